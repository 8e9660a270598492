"""The entry point that Ray Train calls in each worker, before it creates a process group."""


def load() -> None:
    """Does nothing more: importing this module has imported `torch_tpu`, which adds the backend.

    The device starts at its first use. Starting it here would wait for the other ranks, and Ray
    has not yet created the store through which they find each other.
    """
