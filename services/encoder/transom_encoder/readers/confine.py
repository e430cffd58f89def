"""What a reader gives up before it sees a file. None of it needs root."""

import ctypes
import errno
import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

from transom.errors import SetupError

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
# From seccomp.h and sched.h.
_ACT_ALLOW, _ACT_ERRNO, _ATTR_ALL_THREADS, _CMP_MASKED_EQ = 0x7FFF0000, 0x00050000, 4, 7
_CLONE_THREAD = 0x10000
# Enough to use its memory, its threads and the descriptors that it is handed. None takes a path or an
# address, or acts on another process.
_ALLOWED_CALLS = (
    *("read", "pread64", "preadv", "preadv2", "write", "lseek", "close"),
    *("recvfrom", "recvmsg", "sendto", "sendmsg"),
    *("brk", "mmap", "mremap", "munmap", "mprotect", "madvise"),
    *("futex", "set_robust_list", "rseq", "sched_yield", "sched_getaffinity", "getpid", "gettid"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "restart_syscall", "exit", "exit_group"),
    *("clock_gettime", "gettimeofday", "clock_nanosleep", "getrandom"),
)


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


def restrict(memory_bytes: int, file_bytes: int) -> None:
    """`memory_bytes` is address space beyond what the libraries already take."""
    with suppress(OSError):  # a machine that runs short then ends a reader, not a service
        Path("/proc/self/oom_score_adj").write_text("1000")
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = {
        resource.RLIMIT_AS: mapped + memory_bytes,
        resource.RLIMIT_FSIZE: file_bytes,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        inherited = resource.getrlimit(kind)[1]
        limit = limit if inherited == resource.RLIM_INFINITY else min(limit, inherited)
        resource.setrlimit(kind, (limit, limit))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    # A crash reporter gets a dumpable process's memory, whatever its limit on core files.
    options = {_PR_SET_PDEATHSIG: signal.SIGKILL, _PR_SET_DUMPABLE: 0, _PR_SET_NO_NEW_PRIVS: 1}
    for option, value in options.items():
        if prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
            raise SetupError(f"prctl({option}) failed: {os.strerror(ctypes.get_errno())}")


def filter_calls() -> None:
    """Any other system call fails as if the kernel lacked it, which libraries know how to live with."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError as error:
        raise SetupError("libseccomp is not installed (Debian's package is libseccomp2)") from error
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_ACT_ERRNO | errno.ENOSYS))

    def check(status: int) -> None:
        if status:
            raise SetupError(f"a seccomp filter cannot be set here: {os.strerror(-status)}")

    def allow(name: str, *conditions: _Comparison) -> None:
        number = library.seccomp_syscall_resolve_name(name.encode())
        array = (_Comparison * len(conditions))(*conditions)
        check(library.seccomp_rule_add_array(rules, _ACT_ALLOW, number, len(array), array))

    for name in _ALLOWED_CALLS:
        allow(name)
    allow("clone", _Comparison(0, _CMP_MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    check(library.seccomp_attr_set(rules, _ATTR_ALL_THREADS, 1))
    check(library.seccomp_load(rules))
