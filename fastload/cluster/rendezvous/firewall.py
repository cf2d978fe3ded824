"""Closing a listening socket to all hosts but some. torch's own servers ask nobody for a password.

The socket gets a filter in the kernel (classic BPF), which needs no privilege and no thread. To any other host, the
port then looks as if a firewall dropped its packets.
"""

import ctypes
import errno
import ipaddress
import socket
import struct
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from fastload.errors import FastloadError
from fastload.terminal import warn
from fastload.wording import counted, option

# These are from <asm-generic/socket.h> and <linux/filter.h>.
_SO_ATTACH_FILTER, _SO_LOCK_FILTER = 26, 44
_LOAD_WORD, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x05, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000
_SENDER_AT = {socket.AF_INET: _IP_HEADER + 12, socket.AF_INET6: _IP_HEADER + 8}
_LONGEST_SKIP = 255

# An instruction has its code, how many to skip if its test holds, how many if it does not, and its operand.
_Instruction = tuple[int, int, int, int]
_ACCEPT, _DROP = (_RETURN, 0, 0, 2**32 - 1), (_RETURN, 0, 0, 0)


def admit_only(listener: socket.socket, ips: Iterable[str]) -> None:
    if not _has_filters():
        return
    size = 4 if listener.family == socket.AF_INET else 16
    packed = {ipaddress.ip_address(ip).packed for ip in ips}
    addresses = [struct.unpack(f"!{size // 4}I", address) for address in packed if len(address) == size]
    program = _accepting(addresses, _SENDER_AT[listener.family])
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    try:
        listener.setsockopt(
            socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code))
        )
    except OSError as error:
        advice = (
            "Raise net.core.optmem_max with sysctl."
            if error.errno == errno.ENOMEM
            else f"Use IPv4 for {option('addr')}."
        )
        raise FastloadError(
            f"Cannot close a port to all but {counted(len(addresses), 'host')}: {error.strerror}. {advice}"
        ) from None


def _accepting(addresses: list[tuple[int, ...]], offset: int) -> list[_Instruction]:
    """A program that compares the packet's words from `offset` on with those of the addresses, one word at a time."""
    rests = defaultdict(list)
    for word, *rest in addresses:
        rests[word].append(tuple(rest))
    program: list[_Instruction] = [(_LOAD_WORD, 0, 0, offset)]
    for word, rest_of_each in rests.items():
        branch = _accepting(rest_of_each, offset + 4) if rest_of_each[0] else [_ACCEPT]
        if len(branch) <= _LONGEST_SKIP:
            program += [(_JUMP_IF_EQUAL, 0, len(branch), word), *branch]
        else:
            program += [(_JUMP_IF_EQUAL, 1, 0, word), (_JUMP, 0, 0, len(branch)), *branch]
    return [*program, _DROP]


@cache
def _has_filters() -> bool:
    """Linux has them. A sandbox that only imitates it may accept a filter and ignore it."""
    try:
        with socket.socket() as probe:
            probe.getsockopt(socket.SOL_SOCKET, _SO_LOCK_FILTER)
    except OSError:
        warn("This system has no socket filters, so torch's ports are open to any host. Close them with a firewall.")
        return False
    return True
