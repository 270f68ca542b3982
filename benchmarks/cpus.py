"""The page's table by kind of CPU. A run fills its own kind's column, and keeps the others."""

from reporting import MEAN, cells

# A table, its column, what its rows are called here, and which are taken if not all.
SOURCES = [
    ("serving", "Steady", "Requests: {}", None),
    ("speed-train", "Time ratio", "Training step: {}", None),
    ("single_ops", "Of the peak", "{}, of the memory's rate", ("Depthwise 3×3", "Pool")),
]
KINDS = {"avx512f": "AVX-512", "avx_vnni": "AVX2 and VNNI", "avx2": "AVX2", "asimddp": "ARM"}


def table(before: str, tables: dict[str, str]) -> str:
    """`before` is the table that the page has now."""
    machine = cells(tables["machine"], "")
    kind = next((KINDS[x] for x in KINDS if x in machine["Instructions"].split(", ")), "Other")
    titles = [title.strip() for title in before.splitlines()[0].split("|")[2:-1]]
    columns = {title: cells(before, title) for title in titles}
    columns[kind] = {"CPU": machine["CPU"]}
    for name, title, label, parts in SOURCES:
        for row, figure in cells(tables[name], title).items():
            is_wanted = parts is None or any(
                part in row and "gradient" not in row for part in parts
            )
            if is_wanted and row != MEAN:
                columns[kind][label.format(row)] = figure

    lines = [["", *columns], ["---", *["---:"] * len(columns)]]
    for row in dict.fromkeys(row for own in (columns[kind], *columns.values()) for row in own):
        lines.append([row, *(own.get(row, "") for own in columns.values())])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
