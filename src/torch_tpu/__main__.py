"""The entry point of `python -m torch_tpu`."""

from torch_tpu._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
