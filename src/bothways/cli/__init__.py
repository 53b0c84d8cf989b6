"""The command line. NumPy and the rest of the library are imported only when a command runs."""

import atexit
import gc
import importlib.util
import io
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, UnknownOptionError

from bothways.cli.analyses import run_proportion, run_regression, run_two_proportions
from bothways.cli.rates import run_compare_paired_proportions, run_compare_rates, run_estimate_rate
from bothways.cli.statistic import run_statistic
from bothways.cli.studies import run_study, summarize_results
from bothways.core import __version__
from bothways.core.errors import InputError, RunError
from bothways.core.scope import describe_unsupported_keyword
from bothways.report.text import escape_control_characters

app = App(
    name="bothways",
    help="Analyse data the Bayesian and the frequentist way, and see which method deserves trust.",
    version=__version__,
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
)
app.command(run_regression, name="regress", sort_key=1)
app.command(run_statistic, name="estimate-statistic", sort_key=2)
app.command(run_proportion, name="proportion", sort_key=3)
app.command(run_two_proportions, name="two-proportions", sort_key=4)
app.command(run_compare_paired_proportions, name="compare-paired-proportions", sort_key=5)
app.command(run_estimate_rate, name="estimate-rate", sort_key=6)
app.command(run_compare_rates, name="compare-rates", sort_key=7)
app.command(run_study, name="study", sort_key=8)
app.command(summarize_results, name="summarize", sort_key=9)


def _defer_numpy_tools() -> None:
    """Load NumPy's test and Fortran tools on first use.

    SciPy reads every attribute of NumPy when it is imported, which would load them in full, and
    pytest with them. That takes up to a fifth of a short command.
    """
    for name in {"numpy.f2py", "numpy.testing"} - sys.modules.keys():
        if (spec := importlib.util.find_spec(name)) and spec.loader:
            spec.loader = importlib.util.LazyLoader(spec.loader)
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            setattr(sys.modules["numpy"], name.removeprefix("numpy."), module)


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit code: 0 on success, 1 on a failed run, 2 on bad input, 130 on Ctrl-C."""
    # Arrow's default allocator reserves 1 GB of address space, which can exceed a memory limit.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    atexit.register(gc.freeze)  # garbage collection at exit would take 20% of a short run
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    if len(arguments) > 1 and set(app.help_flags).isdisjoint(arguments):
        _defer_numpy_tools()
    try:
        app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
        sys.stdout.flush()
    except UnknownOptionError as error:
        name = (error.token.keyword or error.token.value).partition("=")[0]
        return _report_error(describe_unsupported_keyword(name) or str(error), 2)
    except (InputError, CycloptsError) as error:
        return _report_error(str(error), 2)
    except RunError as error:
        return _report_error(str(error), 1)
    except MemoryError:
        return _report_error(
            "there is not enough memory. Use fewer draws or workers, or allow more memory.", 1
        )
    except KeyboardInterrupt:  # a study has already printed what it kept
        return 130
    except OSError as error:
        # Redirect standard output to the null device, so that the flush at exit cannot fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if isinstance(error, BrokenPipeError) else _report_error(f"{error}.", 1)
    return 0


def _report_error(message: str, exit_code: int) -> int:
    print(
        "bothways:",
        "\n".join(map(escape_control_characters, message.rstrip().split("\n"))),
        file=sys.stderr,
    )
    return exit_code
