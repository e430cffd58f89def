"""On PYTHONPATH, it makes a CPU's engines record strictly what they would run again."""

import sys

if any(word.startswith("transom_") and word.endswith(".engine") for word in sys.orig_argv):
    from benchmarks.gpu.strict import plan_strictly
    from transom.engine import build

    build.plan_graphs = plan_strictly
