"""`perfkit bench`: checks and times solutions of a task file in KernelBench's convention."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from perfkit.errors import UsageError, describe, require, why_not_importable
from perfkit.frontends.benchmark import bench, described
from perfkit.frontends.scripts import Scripts
from perfkit.frontends.torch_compile import torch_compile
from perfkit.harness.devices import find_device
from perfkit.spec import DeviceKind, Variant

SEED = 0
OWN_VARIANTS = ("Model", "torch_compile")


def bench_task(
    task_path: Path,
    solution_paths: Sequence[Path],
    device: DeviceKind,
    eval_mode: bool = False,
    **options: Any,
) -> int:
    """Prints the table. It returns 1 if a solution is wrong, and raises if one got no verdict.

    `options` go to `bench`.
    """
    for path in (task_path, *solution_paths):
        require(path.is_file(), f"There is no file {path}.")
    found = why_not_importable("torch") or find_device(device)
    if reason := found if isinstance(found, str) else found.why_not("torch"):
        advice = "" if device == "cpu" or "install" in reason else " Try --device cpu."
        raise UsageError(f"Nothing can be measured: {reason}.{advice}")
    torch = sys.modules["torch"]
    scripts = Scripts()
    try:
        task = scripts.imported(task_path)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Importing {task_path} raised {describe(error)}") from error
    for name in ("Model", "get_init_inputs", "get_inputs"):
        require(hasattr(task, name), f"The task {task_path} does not define {name}.")

    def built(cls: Callable[..., Any]) -> Any:
        torch.manual_seed(SEED)
        arguments = task.get_init_inputs()
        torch.manual_seed(SEED)
        module = cls(*arguments).to("cuda" if device == "gpu" else "cpu")
        return module.eval() if eval_mode else module

    try:
        model = built(task.Model)
    except Exception as error:
        raise UsageError(f"Building the Model of {task_path} raised {describe(error)}") from error
    named = _named(solution_paths)
    solutions = [_solution(scripts, path, name, built) for name, path in named.items()]
    variants = [Variant(model, name="Model"), torch_compile(model, fullgraph=False), *solutions]
    shape = {}
    with contextlib.suppress(Exception), torch.device("meta"):  # This draws sizes, and no values.
        shape = described(task.get_inputs(), model)
    options |= {"seed": SEED, "device": device}
    try:
        with torch.no_grad(), scripts.guarded():
            run = bench(
                variants, lambda **_: task.get_inputs(), [shape], name=task_path.stem, **options
            )
    except UsageError as error:
        advice = "Its mode is eval already, so" if eval_mode else "Try --eval, or else"
        raise UsageError(
            str(error).replace("Call .eval() on the module, or else", advice)
        ) from None
    print(run.section.summary().text)
    rows = run.frame[run.frame["headline"]].set_index("variant")
    judged = rows.loc[[each.name for each in solutions] or ["Model"]]
    if (judged["status"] == "failed").any():
        return 1
    for name, reason in judged[judged["status"] == "skipped"]["reason"].items():
        raise UsageError(f"{name} got no verdict: {reason}.")
    return 0


def _named(paths: Sequence[Path]) -> dict[str, Path]:
    """A solution is named by its file, or by its whole path where that would be ambiguous."""
    unique = list(dict.fromkeys(paths))
    stems = [*OWN_VARIANTS, *(path.stem for path in unique)]
    return {path.stem if stems.count(path.stem) == 1 else str(path): path for path in unique}


def _solution(scripts: Scripts, path: Path, name: str, built: Callable[[Any], Any]) -> Variant:
    """A solution that cannot be imported or built is wrong, and the others are still judged."""
    try:
        file = scripts.imported(path)
        if hasattr(file, "ModelNew"):
            return Variant(built(file.ModelNew), name=name)
    except (Exception, SystemExit) as error:
        reason = f"loading it raised {describe(error)}"

        def unloadable(*_: object) -> None:
            raise UsageError(reason)

        return Variant(unloadable, name=name)
    raise UsageError(f"The solution {path} does not define ModelNew.")
