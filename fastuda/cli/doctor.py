import fastuda
from fastuda.runtime.errors import FastudaError


def doctor() -> None:
    """Show the GPU, driver and back ends, and test each against its reference."""
    from fastuda.cli.show import show_table

    diagnosis = fastuda.doctor()
    show_table(["Machine", ""], diagnosis.machine.items(), text_columns=2)
    print()
    show_table(["Back end", "State", "Result, or how to install"], diagnosis.backends, text_columns=3)
    if failed := [finding.name for finding in diagnosis.backends if finding.state == "failed"]:
        raise FastudaError(f"The self-test failed for {', '.join(failed)}. Reinstall, or choose another back end.")
