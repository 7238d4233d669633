import atexit
import gc
import sys

from nnattn_core.process_state import configure_allocator

UNSUPPORTED_PYTHON = (
    "The nnattn command needs Python 3.14; on other versions only the nnDetection plug-in is installed.\n"
    "Run scripts/setup in a clone of nnattn, which finds or downloads Python 3.14."
)


def _skip_final_collections() -> None:
    """They take a sixth of `evaluate`. Triton, which torch may import, prints a leak report without them."""
    if "torch" not in sys.modules:
        gc.freeze()


def main() -> None:
    if sys.version_info < (3, 12):  # GPU images with Python 3.12 can run a checkout
        sys.exit(UNSUPPORTED_PYTHON)
    # Importing torch and nnU-Net creates many long-lived objects, which the collector would scan repeatedly.
    gc.set_threshold(200_000)
    atexit.register(_skip_final_collections)
    if sys.argv[1:] != ["--help"]:
        configure_allocator()
    try:
        from nnattn.cli import app
    except ModuleNotFoundError as error:
        if sys.version_info[:2] == (3, 14):
            raise
        sys.exit(f"{error}. {UNSUPPORTED_PYTHON}")

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="nnattn")


if __name__ == "__main__":
    main()
