"""The riffle8 command, which at its very end says whether its process groups still exist."""

import atexit
import sys
import weakref

from riffle8.cli import main
from riffle8.ops.ranks import Ranks

groups, start_ranks = {}, Ranks.__init__


def watch(ranks, group, device_type):
    groups[group.group_name] = weakref.ref(group)
    start_ranks(ranks, group, device_type)


def report():
    alive = sum(each() is not None for each in groups.values())
    sys.stderr.write(f"groups used: {len(groups)}; alive at exit: {alive}\n")


if __name__ == "__main__":
    Ranks.__init__ = watch
    atexit.register(report)  # before riffle8's own, so it runs after
    main()
