#include "dispatch/vision.h"

#include "device/library.h"
#include "dispatch/record.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;

Tensor Nms(const Tensor& boxes, const Tensor& scores, double threshold) {
  TORCH_CHECK(boxes.dim() == 2 && boxes.size(1) == 4 && scores.sizes() == boxes.sizes().slice(0, 1),
              "nms needs boxes of [n, 4] and scores of [n], but got ", boxes.sizes(), " and ",
              scores.sizes());
  Tensor order = scores.argsort(/*stable=*/true, /*dim=*/0, /*descending=*/true);
  if (order.numel() == 0) return order;
  return order.masked_select(Record("nms", {boxes.index_select(0, order), threshold})[0]);
}

Tensor RoiAlign(const Tensor& input, const Tensor& rois, double spatial_scale, int64_t height,
                int64_t width, int64_t sampling_ratio, bool is_aligned) {
  TORCH_CHECK(input.dim() == 4 && rois.dim() == 2 && rois.size(1) == 5,
              "roi_align needs an input of [n, c, h, w] and rois of [k, 5], but got ",
              input.sizes(), " and ", rois.sizes());
  return Record("roi_align",
                {input, rois, spatial_scale, height, width, sampling_ratio, is_aligned})[0];
}

Tensor RoiAlignBackward(const Tensor& grad, const Tensor& rois, double spatial_scale,
                        int64_t /*pooled_height*/, int64_t /*pooled_width*/, int64_t images,
                        int64_t channels, int64_t height, int64_t width, int64_t sampling_ratio,
                        bool is_aligned) {
  return Record("roi_align_backward",
                {grad, rois, spatial_scale, Dims{images, channels, height, width}, sampling_ratio,
                 is_aligned})[0];
}

Tensor DeformConv2d(const Tensor& input, const Tensor& weight, const Tensor& offset,
                    const Tensor& mask, const Tensor& bias, int64_t stride_y, int64_t stride_x,
                    int64_t pad_y, int64_t pad_x, int64_t dilation_y, int64_t dilation_x,
                    int64_t groups, int64_t offset_groups, bool has_mask) {
  TORCH_CHECK(input.dim() == 4 && weight.dim() == 4 && groups > 0 && offset_groups > 0 &&
                  input.size(1) == weight.size(1) * groups && weight.size(0) % groups == 0 &&
                  input.size(1) % offset_groups == 0,
              "deform_conv2d cannot apply a weight of ", weight.sizes(), " to an input of ",
              input.sizes(), " with ", offset_groups, " groups of offsets");
  TORCH_CHECK(stride_y > 0 && stride_x > 0, "deform_conv2d needs strides above 0");
  auto positions = [&](int64_t dim, int64_t stride, int64_t pad, int64_t dilation) {
    return (input.size(dim) + 2 * pad - dilation * (weight.size(dim) - 1) - 1) / stride + 1;
  };
  Dims shape = {input.size(0), offset_groups * weight.size(2) * weight.size(3),
                positions(2, stride_y, pad_y, dilation_y),
                positions(3, stride_x, pad_x, dilation_x)};
  TORCH_CHECK(!has_mask || mask.sizes() == shape, "deform_conv2d needs a mask of ",
              c10::IntArrayRef(shape), ", but got ", mask.sizes());
  shape[1] *= 2;
  TORCH_CHECK(offset.sizes() == shape, "deform_conv2d needs an offset of ", c10::IntArrayRef(shape),
              ", but got ", offset.sizes());
  return Record("deform_conv2d",
                {input, weight, offset, has_mask ? mask : Tensor(), bias,
                 Dims{stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x}})[0];
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> DeformConv2dBackward(
    const Tensor& grad, const Tensor& input, const Tensor& weight, const Tensor& offset,
    const Tensor& mask, const Tensor& /*bias*/, int64_t stride_y, int64_t stride_x, int64_t pad_y,
    int64_t pad_x, int64_t dilation_y, int64_t dilation_x, int64_t /*groups*/,
    int64_t /*offset_groups*/, bool has_mask) {
  std::vector<Tensor> grads = Record(
      "deform_conv2d_backward", {grad, input, weight, offset, has_mask ? mask : Tensor(),
                                 Dims{stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x}});
  return {grads[0], grads[1], grads[2], has_mask ? grads[3] : mask.new_zeros(mask.sizes()),
          grads[4]};
}

}  // namespace

void RegisterVisionOps() {
  auto& vision = device::NewLibrary("torchvision");
  vision.impl("nms", Nms);
  vision.impl("roi_align", RoiAlign);
  vision.impl("_roi_align_backward", RoiAlignBackward);
  vision.impl("deform_conv2d", DeformConv2d);
  vision.impl("_deform_conv2d_backward", DeformConv2dBackward);
}

}  // namespace torch_tpu::dispatch
