from fastuda.runtime.interrupts import exit_on_ctrl_c


def main() -> None:
    exit_on_ctrl_c()  # before the imports, which take a moment
    from fastuda import cli

    cli.main()


if __name__ == "__main__":
    main()
