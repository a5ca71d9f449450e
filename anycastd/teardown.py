"""`anycastd teardown`: stops the daemon and undoes all that it did to the host."""

import contextlib
import ctypes
import os
import select
import signal
from pathlib import Path

from anycastd.datapath import network, removal, requirements
from anycastd.errors import Refusal
from anycastd.ops import rundir

_STOP_PATIENCE = 5.0
_CLONE_NEWNET = 0x40000000


def teardown(run_dir: Path) -> bool:
    """Returns whether there was anything to undo."""
    requirements.require_privileges()
    if (pid := rundir.holder(run_dir)) is not None:
        _stop(pid, run_dir)
    with rundir.claim(run_dir) as claim:
        record = claim.record
        is_elsewhere = (
            record
            and record.boot == rundir.boot_id()
            and record.namespace != network.namespace_cookie()
        )
        if is_elsewhere:
            raise Refusal(
                f"The daemon of {run_dir} ran in another network namespace: run teardown there, "
                "or delete the directory if that namespace is gone."
            )
        removed = removal.remove_hooks(run_dir)
        claim.clear()
    return removed or pid is not None


def _stop(pid: int, run_dir: Path) -> None:
    """Also joins the daemon's network namespace, where its hooks are."""
    if pid <= 0:
        raise Refusal(f"The daemon of {run_dir} runs in another container: run teardown there.")
    with contextlib.suppress(ProcessLookupError):
        process = os.pidfd_open(pid)
        try:
            if rundir.holder(run_dir) != pid:  # it has ended, and the number may be another's
                return
            if ctypes.CDLL(None, use_errno=True).setns(process, _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            for request in (signal.SIGTERM, signal.SIGKILL):
                signal.pidfd_send_signal(process, request)
                if select.select([process], [], [], _STOP_PATIENCE)[0]:
                    return
        finally:
            os.close(process)
