"""Dropping the sandboxed process's privileges before it runs any generated code. Linux only.

Landlock limits which files it may open. Its first version, in Linux 5.13, does nothing about truncation, metadata,
signals or sockets, so seccomp allows only the system calls that a computation needs. Both work without privileges or
namespaces. Only the first version's rights are used, so the sandbox is the same on every kernel.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import signal
import termios
from pathlib import Path

import pyseccomp as seccomp
from landlock import FSAccess, Ruleset

FIRST_VERSION_RIGHTS = FSAccess(FSAccess.REFER - 1)
PR_SET_PDEATHSIG = 1
CLONE_THREAD = 0x10000
HARMLESS_CALLS = """
    read readv pread64 write writev lseek close getdents64 getcwd stat lstat fstat newfstatat statx readlink readlinkat
    brk mprotect mremap munmap futex set_robust_list rseq sched_yield sched_getaffinity exit exit_group
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall setitimer
    clock_gettime clock_getres gettimeofday time times getrusage nanosleep clock_nanosleep select pselect6
    getpid gettid getuid geteuid getgid getegid getrandom uname sysinfo
"""


def confine(readable: list[str], limits: dict[str, int]) -> None:
    """Afterwards, the process can write only regular files in its working directory. Call before starting threads."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    for name, wanted in limits.items():
        _, ceiling = resource.getrlimit(limit := getattr(resource, f"RLIMIT_{name}"))
        value = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(limit, (value, value))
    _limit_files(readable)
    _limit_system_calls()


def _limit_files(readable: list[str]) -> None:
    rules = Ruleset(FIRST_VERSION_RIGHTS)
    for path in filter(Path.exists, map(Path, readable)):
        rules.allow(path, rules=FSAccess.READ_FILE | FSAccess.READ_DIR if path.is_dir() else FSAccess.READ_FILE)
    rules.allow(".", rules=FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.WRITE_FILE | FSAccess.MAKE_REG)
    rules.apply()


def _limit_system_calls() -> None:
    calls = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))  # on this error, libc falls back to an older call

    def allow(name: str, argument: int, value: int, mask: int = 0xFFFFFFFF) -> None:
        calls.add_rule(seccomp.ALLOW, name, seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value))

    for name in HARMLESS_CALLS.split():
        calls.add_rule(seccomp.ALLOW, name)
    # O_TRUNC would empty a file that is opened only to be read. O_TMPFILE would hide a file from the scratch limit.
    checked = os.O_ACCMODE | (os.O_TMPFILE & ~os.O_DIRECTORY)
    allow("openat", 2, os.O_RDONLY, checked | os.O_TRUNC)
    allow("openat", 2, os.O_WRONLY, checked)
    allow("openat", 2, os.O_RDWR, checked)
    allow("mmap", 3, 0, mmap.MAP_SHARED)  # shared pages can outlive their mapping, and so evade the memory limit
    allow("clone", 0, CLONE_THREAD, CLONE_THREAD)  # threads, but no processes
    for command in fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL:  # other commands lock files or direct signals
        allow("fcntl", 1, command)
    allow("ioctl", 1, termios.FIOCLEX)
    calls.load()
