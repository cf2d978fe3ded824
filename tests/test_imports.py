"""The layers of packages are import-linter's job, in pyproject.toml. It does not see circles inside a package."""

import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("fastload", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "fastload.training.loop" in imports["fastload.training.entry_point"]  # Imports inside functions count.
    graphlib.TopologicalSorter(imports).prepare()  # Its CycleError names the circle.
