"""Importing, the variables, and the life of the process. Most tests start a new process."""

import pytest
from strict_plugin import CPU_PLUGIN

import _torch_tpu_probe
from forking import fork_python
from support import FALLBACKS, MODES, run_python


def test_import_starts_no_client_and_normal_use_prints_nothing():
    process = run_python("""
        import torch
        assert not hasattr(torch, "tpu")
        import torch_tpu
        torch.manual_seed(1)
        assert torch.tpu.is_available() and torch.tpu.device_count() == 1
        assert not torch.tpu.is_initialized()
        model = torch.nn.Linear(64, 64).to("tpu")
        model(torch.ones(64, 64, device="tpu")).sum().backward()
        assert model.bias.grad.tolist() == [64] * 64
        (model.weight @ model.weight).relu()  # Exit with work still recorded.
    """)
    assert process.stdout == process.stderr == ""


def test_choosing_a_plugin_autoloads_and_takes_any_path():
    code = "import torch; print(torch.tpu.device_count(), torch.ones(2, device='tpu:2').sum())"
    process = run_python(code, TORCH_TPU_PLUGIN=CPU_PLUGIN, TORCH_TPU_CPU_DEVICES=3)
    assert process.stdout == "3 tensor(2., device='tpu:2')\n"


def test_a_bad_variable_names_itself_and_can_be_corrected():
    fork_python("""
        import os, pytest, torch, torch_tpu
        for name, value in [
            ("TORCH_TPU_PLUGIN", "/no/such/plugin.so"), ("TORCH_TPU_PLUGIN", "gpu"),
            ("TORCH_TPU_MODE", "fast"), ("TORCH_TPU_FALLBACK", "never"),
            ("TORCH_TPU_CPU_DEVICES", "0"), ("TORCH_TPU_CPU_DEVICES", "two"),
        ]:
            os.environ[name] = value
            with pytest.raises(ValueError, match=f"{name}.*{value}"):
                torch.ones(1, device="tpu")
            del os.environ[name]
        assert torch.ones(1, device="tpu").item() == 1
    """)


@pytest.mark.parametrize("path", [__file__, "torch._C.__file__"])
def test_a_file_that_is_no_plugin_is_named(path):
    fork_python(f"""
        import os, pytest, torch, torch_tpu
        path = os.environ["TORCH_TPU_PLUGIN"] = {path if path.startswith("torch") else repr(path)}
        with pytest.raises(RuntimeError, match="TORCH_TPU_PLUGIN") as raised:
            torch.ones(1, device="tpu")
        assert path in str(raised.value)
    """)


def test_chips_without_libtpu_name_the_extra():
    run_python("""
        import sys, pytest, torch, _torch_tpu_probe
        _torch_tpu_probe.count_tpu_devices = lambda: 4
        sys.modules["libtpu"] = None
        import torch_tpu
        assert torch.tpu.is_available()
        with pytest.raises(RuntimeError, match=r"torch-tpu-pjrt\\[tpu\\]"):
            torch.ones(1, device="tpu")
    """)


def test_chips_are_counted_by_their_pci_ids(tmp_path, monkeypatch):
    devices = [
        ("0x1ae0", "0x006f"),
        ("0x1ae0", "0x0027"),
        ("0x1ae0", "0x0042"),
        ("0x10de", "0x006f"),
    ]
    for slot, (vendor, device) in enumerate(devices):
        (folder := tmp_path / str(slot)).mkdir()
        (folder / "vendor").write_text(vendor + "\n")
        (folder / "device").write_text(device + "\n")
    monkeypatch.setattr(_torch_tpu_probe, "PCI_DEVICES", tmp_path)
    assert _torch_tpu_probe.count_tpu_devices() == 3


def test_a_container_counts_only_the_chips_that_it_was_given(tmp_path, monkeypatch):
    for slot in range(4):
        (folder := tmp_path / "bus" / str(slot)).mkdir(parents=True)
        (folder / "vendor").write_text("0x1ae0")
        (folder / "device").write_text("0x006f")
        (folder / "driver").symlink_to(tmp_path / "vfio-pci")
        (folder / "iommu_group").symlink_to(tmp_path / "groups" / str(10 + slot))
    (tmp_path / "12").touch()
    monkeypatch.setattr(_torch_tpu_probe, "PCI_DEVICES", tmp_path / "bus")
    monkeypatch.setattr(_torch_tpu_probe, "VFIO_GROUPS", tmp_path)
    assert _torch_tpu_probe.count_tpu_devices() == 1


def test_another_torch_gets_one_sentence():
    run_python("""
        import os, pytest, torch
        built_for, torch.__version__ = torch.__version__.partition("+")[0], "2.99.0"
        sentence = f"^torch_tpu was built for torch {built_for} but torch 2.99.0 is"
        with pytest.raises(ImportError, match=sentence):
            import torch_tpu
        # On a TPU host, or with a chosen plugin, `import torch` ends with this call.
        os.environ["TORCH_TPU_PLUGIN"] = "cpu"
        with pytest.warns(UserWarning, match=sentence):
            torch._import_device_backends()
    """)


def test_import_after_a_backward_pass_works():
    run_python("""
        import torch
        torch.ones(2, requires_grad=True).sum().backward()
        import torch_tpu
        x = torch.ones(2, device="tpu", requires_grad=True)
        (3 * x).sum().backward()
        assert x.grad.tolist() == [3, 3]
    """)


def test_a_forked_child_raises_and_the_parent_goes_on():
    run_python("""
        import multiprocessing, pytest, torch, torch_tpu
        x = torch.ones(2, device="tpu") + 1

        def child():
            for use in (lambda: x + 1, x.cpu, lambda: torch.ones(1, device="tpu")):
                with pytest.raises(RuntimeError, match="forked.*spawn"):
                    use()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        assert process.exitcode == 0
        loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, pin_memory=True)
        assert [(x * batch.to("tpu")).tolist() for batch in loader] == [[0, 2], [4, 6]]
    """)


@pytest.mark.parametrize(("mode", "executions"), [("fused", 1), ("per_op", 3), ("blocking", 3)])
def test_the_mode_variable(mode, executions):
    code = """
        import torch, torch_tpu
        assert (torch.tensor(1.0).to("tpu") + 1).mul(3).neg().item() == -6
        print(torch.tpu.metrics()["executions"])
    """
    assert int(fork_python(code, TORCH_TPU_MODE=mode).stdout) == executions


@pytest.mark.parametrize("position", range(3))
def test_the_suite_lists_the_settings_in_the_order_of_their_enums(position):
    code = "from torch_tpu import _C; print(_C.set_mode(0), _C.set_fallback(0))"
    names = {"TORCH_TPU_MODE": MODES[position], "TORCH_TPU_FALLBACK": FALLBACKS[position]}
    assert fork_python(code, **names).stdout == f"{position} {position}\n"


def test_variables_take_the_usual_spellings_and_a_wrong_one_gets_the_list():
    fork_python("""
        import os, pytest, torch, torch_tpu
        from torch_tpu import _C
        os.environ.update(TORCH_TPU_MODE=" Blocking\\t", TORCH_TPU_PLUGIN="CPU ")
        os.environ.update(TORCH_TPU_CPU_DEVICES=" 3 ", TORCH_TPU_CACHE_DIR="OFF")
        for name in ("TORCH_TPU_BUCKETS", "TORCH_TPU_TRUST_CACHE"):
            os.environ[name] = "maybe"
            with pytest.raises(ValueError, match=f"{name} must be one of on, off, 1, 0, true"):
                torch.tpu.init()
            for spelling in ("1", "true", "ON", " Yes ", "0", "False", "no", "off\\n"):
                os.environ[name] = spelling
                assert torch.tpu.device_count() == 3
        os.environ["TORCH_TPU_DUMP"] = "/dev/null/programs"
        with pytest.raises(ValueError, match="TORCH_TPU_DUMP must be a folder"):
            torch.tpu.init()
        del os.environ["TORCH_TPU_DUMP"]
        assert (_C.set_mode(0), _C.set_buckets(0), _C.paths()["cache"]) == (2, 1, b"")
    """)
