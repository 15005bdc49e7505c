"""`pytest --farm-device emulator:sm_80` runs a project's GPU tests on the emulator, checked as by `farm check`."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from farm.results.verdicts import CheckReport


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("kernelfarm").addoption(
        "--farm-device",
        metavar="emulator:sm_80",
        help="Run Triton kernels on kernelfarm's emulator, and fail a test in which one has a fault.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may ask for a GPU already."""
    if device := getattr(early_config.known_args_namespace, "farm_device", None):
        early_config.pluginmanager.register(_Checks(device), "kernelfarm-checks")


class _Checks:
    def __init__(self, device: str) -> None:
        from farm.records.errors import FarmError
        from farm.results.verdicts import CheckReport
        from farm.targets.selection import arch_to_check
        from farm.text.options import CHECKED_CONFIGS
        from farm.triton.script import require_triton

        try:
            arch = arch_to_check(device)
            require_triton("--farm-device")
            from farm.triton.checking import Checker

            self._checker, self._all = Checker(arch, CHECKED_CONFIGS), CheckReport()
        except FarmError as error:
            raise pytest.UsageError(str(error).replace("--device", "--farm-device")) from None

    def _concluded(self, has_failed: bool) -> "CheckReport":
        from farm.results.verdicts import CheckReport

        self._all.add(report := self._checker.conclude(has_failed))
        return CheckReport(report.having("fault"))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """A fault in a fixture, or while the tests were collected, fails the test that comes next."""
        from farm.triton.launch import NotEmulatedError

        try:
            result = yield
        except BaseException as error:
            faults = self._concluded(has_failed=isinstance(error, Exception))
            if faults.verdicts and not isinstance(error, KeyboardInterrupt):
                item.add_report_section("call", "farm check", str(faults))
                if isinstance(error, pytest.skip.Exception | NotEmulatedError):
                    pytest.fail(str(faults), pytrace=False)
            elif isinstance(error, NotEmulatedError):
                pytest.skip(f"unchecked: {error}")
            raise
        if (faults := self._concluded(has_failed=False)).verdicts:
            pytest.fail(str(faults), pytrace=False)
        return result

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """For what the last fixtures launched as they ended."""
        if self._concluded(has_failed=False).verdicts and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from farm.results.verdicts import CheckReport

        if self._all.verdicts:
            doubtful = CheckReport([*self._all.having("fault"), *self._all.having("unchecked")], self._all.notes)
            terminalreporter.section("farm check")
            terminalreporter.write_line("\n".join([*str(doubtful).splitlines()[:-1], self._all.summary]))
