"""Run the benchmarks and write their tables into the docs: python benchmarks/run.py [NAME ...]

A table in docs/ follows a line `<!-- table module.function -->`, which names what measures it.
Each NAME is a module or a table; with none, all of them run.
"""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
TABLE = re.compile(r"^<!-- table (\S+) -->\n((?:\|.*\n)*)", re.MULTILINE)


def measured(name):
    module, function = name.split(".")
    table = getattr(import_module(module), function)()
    return table and table.printed()


def rewrite(page, name, lines):
    def replaced(match):
        return f"<!-- table {name} -->\n{lines}" if match[1] == name else match[0]

    page.write_text(TABLE.sub(replaced, page.read_text("utf-8")), "utf-8")


def main(wanted):
    pages = {
        name: page
        for page in sorted(DOCS.glob("*.md"))
        for name, _ in TABLE.findall(page.read_text("utf-8"))
    }
    if unknown := wanted - set(pages) - {name.split(".")[0] for name in pages}:
        sys.exit(f"no table is named {', '.join(unknown)}; there are {', '.join(pages)}")
    for name, page in pages.items():
        if not wanted or wanted & {name, name.split(".")[0]}:
            print(f"\n{name}", flush=True)
            # A process of its own, free of the threads and memory that the last one left.
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                if lines := process.submit(measured, name).result():
                    rewrite(page, name, lines)


if __name__ == "__main__":
    main(set(sys.argv[1:]))
