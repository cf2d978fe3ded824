import os
import platform
import subprocess
import sys

import pytest

from tests.skipping import OTHER_HARDWARE

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason=f"{OTHER_HARDWARE}: malloc is not glibc's")

# It prints how many blocks of 40 MB the kernel counts for the process, after each has been filled and freed.
SCRIPT = """
import os
from fastload.hardware import allocator

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 40e6

def fill(blocks):
    len(b"x" * (blocks * 40_000_000))
    print(round(resident() - start))

start = resident()
with allocator.reusing_pages():
    fill(1)
fill(2)
allocator.give_back()
fill(1)
"""


@pytest.mark.parametrize(
    ("environment", "kept"),
    [
        ({}, "1 1 0"),
        ({"MALLOC_MMAP_THRESHOLD_": "65536"}, "0 0 0"),
        ({"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=65536"}, "0 0 0"),
    ],
)
def test_only_a_steps_memory_is_kept_and_only_until_it_is_given_back(environment, kept):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | environment, text=True)
    assert output.split() == kept.split()
