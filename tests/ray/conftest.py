# pytest collects this file only when it is named, as `make test-ray` does after installing Ray.
collect_ignore = ["test_ray_train.py"]
