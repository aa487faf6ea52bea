"""The entry of the `stateward` command, and of `python -m stateward`."""

import gc


def main() -> None:
    # Most of a short command's time goes to imports, which make many objects and no garbage. So
    # the collector runs less often, and not at all on the way out.
    gc.set_threshold(50_000)
    from stateward import cli

    try:
        cli.main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
