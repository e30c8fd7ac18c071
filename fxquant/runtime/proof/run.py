"""`prove`: build each route of an export, run it, compare it with the simulation, and time it against float."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fxquant.errors import ConfigError, EngineError, unknown
from fxquant.runtime.nms import copy_without_nms, has_nms
from fxquant.runtime.onnx_files import existing_model, input_signatures, load_model
from fxquant.runtime.profiles import Profile, Shapes, parse_profiles
from fxquant.runtime.proof.criterion import Check, judge, snr
from fxquant.runtime.proof.file import PROOF, Arrays, Case, Manifest, Route, read_proof_file
from fxquant.runtime.proof.result import Proof, RouteResult, Status
from fxquant.runtime.proof.shapes import cases_within, describe, profile_for, usual_inputs
from fxquant.runtime.proof.targets import Built, CpuTarget, Target, TensorRtTarget
from fxquant.runtime.releases import release_of
from fxquant.runtime.report import Layer
from fxquant.runtime.runners import Runner
from fxquant.runtime.runners.on_tensorrt import TensorRtRunner
from fxquant.runtime.timing import median_times
from fxquant.utils.files import staged
from fxquant.utils.logger import logger


def prove(
    model: str | os.PathLike[str],
    runtime: str | None = None,
    *,
    route: str | None = None,
    shapes: Shapes | None = None,
    engine: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: object,
) -> Proof:
    """Check an export on this machine, by the proof that was written beside it. The result is true if it passed.

    A route that differs, or cannot be built or run, is in the result. Only wrong arguments, a missing runtime and
    files that are missing, damaged or of another export raise an error.

    Args:
        model: The export's ``<model_name>.onnx``.
        runtime: "tensorrt", "onnxruntime", "openvino" or "tvm". By default, the one that it was prepared for.
        route: The one route to check, such as "qdq" or "table". By default, all that the runtime reads.
        shapes: ``{input: (min, opt, max)}``. It is timed at opt. By default they span the proof's inputs.
        engine: A TensorRT engine of this export to check, in place of building one.
        out: A folder in which to keep the engines that match, as ``<model_name>_<route>.engine``.
        options: Those of the CPU runtime's runner, or of `build_engine`.
    """
    path = existing_model(model)
    manifest, cases = read_proof_file(path.with_name(path.stem + PROOF))
    runtime = str(runtime or ("tensorrt" if engine else manifest.runtime)).lower()
    if runtime != "tensorrt" and (engine or out):
        raise ConfigError(f"Only TensorRT has engines to check or to keep. Drop engine and out for {runtime}.")
    if engine and (shapes or out):
        raise ConfigError(f"'{engine}' is already built. Drop shapes and out, or else the engine.")
    if engine and not Path(engine).is_file():
        raise ConfigError(f"There is no engine at '{engine}'. Check the path, or leave it out to build one.")
    if (engine or out) and has_nms(path):
        raise ConfigError("The proof covers the network without its NMS. Drop engine and out, and use build_engine.")
    given, *more = parse_profiles(shapes)
    if more:
        raise ConfigError("A proof takes one profile. Give shapes as one dict, and prove each profile by itself.")
    with tempfile.TemporaryDirectory(prefix="fxquant-") as scratch:
        target = (
            TensorRtTarget(options, Path(scratch))
            if runtime == "tensorrt"
            else CpuTarget(runtime, options, Path(scratch))
        )
        routes = _routes(manifest, runtime, route, target, only_one=bool(engine))
        session = _Session(path, manifest, cases, routes, target, given, Path(scratch))
        if runtime != manifest.runtime:
            session.notes.append(f"The export is meant for {manifest.runtime}, and this is no proof for that.")
        results = [session.check(name, None if engine is None else Built(Path(engine))) for name in routes]
        proof = session.timed(results)
        return session.with_engines_kept(proof, Path(out)) if out else proof


def _routes(manifest: Manifest, runtime: str, name: str | None, target: Target, only_one: bool) -> dict[str, Route]:
    """Return the routes to check: the one that is named, or else all that the target reads."""
    routes = {key: route for key, route in manifest.routes.items() if route.runtime in (None, runtime)}
    if name is None and isinstance(target, TensorRtTarget) and target.options.get("dla_core") is not None:
        name = "table" if "table" in routes and release_of(target.library.__version__).takes_tables else "qdq"
    if name is None:
        return {"qdq": routes["qdq"]} if only_one else routes
    if name not in routes:
        raise unknown(f"route of this export on {runtime}:", name, routes)
    return {name: routes[name]}


class _Session:
    """One run of a proof. All the files of its routes are checked before any is built."""

    def __init__(
        self,
        path: Path,
        manifest: Manifest,
        cases: Sequence[Case],
        routes: Mapping[str, Route],
        target: Target,
        given: Profile,
        scratch: Path,
    ) -> None:
        self.scratch = scratch
        self.path, self.manifest, self.cases, self.routes, self.target = path, manifest, cases, routes, target
        if path.name not in manifest.digests:
            name = manifest.routes["qdq"].model
            raise ConfigError(f"The proof beside '{path}' was written for '{name}'. Keep the export's file names.")
        for name in dict.fromkeys([path.name, *(x for each in routes.values() for x in (each.model, each.table) if x)]):
            manifest.checked(path.parent, name)
        signatures = input_signatures(load_model(path, external_weights=False).graph)
        self.profile = profile_for(cases, {name: shape for name, (_, shape) in signatures.items()}, given)
        if target.options.get("dla_core") is not None and not given:  # The DLA takes no dynamic shape.
            self.profile = {name: (usual,) * 3 for name, (_, usual, _) in self.profile.items()}
        self.runners: dict[str, Runner] = {}
        self.built: dict[str, Built] = {}
        self.notes = list(manifest.notes)

    def check(self, name: str, engine: Built | None) -> RouteResult:
        """Build a route, unless its ``engine`` is given, and compare its outputs."""
        route, folder, result = self.routes[name], self.path.parent, RouteResult(name, "not run", self.target.obstacle)
        logger.info("Building and running the %s route.", name)
        try:
            table = folder / route.table if route.table else None
            label = f"{self.path.stem}_{name}"
            model = copy_without_nms(folder / route.model, self.scratch)
            built = self.built[name] = engine or self.target.build(label, model, table, self.profile)
            result = replace(result, layers=built.layers)
            if self.target.obstacle:
                return result
            runner = self.target.open(built)
            if engine and isinstance(runner, TensorRtRunner):
                self._take_profile(runner, engine.path)
            found = {index: runner.run(self.cases[index].inputs) for index in cases_within(self.cases, self.profile)}
        except EngineError as error:
            return replace(result, status="failed", reason=str(error))
        self.runners[name] = runner
        checks = [check for index, x in found.items() for check in compare(self.cases[index], index, x, bool(table))]
        return replace(
            result,
            status=status_of(checks, self.cases[0]),
            checks=tuple(checks),
            layers=built.layers or self._layers(runner),
            snr_db=snr([(x, found[i][key]) for i in found for key, x in self.cases[i].simulated.items()]),
            float_snr_db=self._against_float(found),
        )

    def timed(self, results: Sequence[RouteResult]) -> Proof:
        """Return the proof, with the times of the routes that ran and of the float model."""
        numbers, manifest = cases_within(self.cases, self.profile), self.manifest
        if left := len(self.cases) - len(numbers):
            self.notes.append(f"{left} of the proof's {len(self.cases)} sets of inputs lie outside the shapes.")
        feed = usual_inputs(self.cases[numbers[0]].inputs, self.profile)
        runners, baseline, times = dict(self.runners), None, {}
        if runners and manifest.float_model:
            try:
                runners["float"], baseline = self.target.open_float(manifest, self.path.parent, self.profile)
                runners["float"].run(feed)
            except (EngineError, ConfigError) as error:
                runners.pop("float", None)
                self.notes.append(f"The float model was not timed. {error}")
        try:
            seconds = median_times({name: (runner, feed) for name, runner in runners.items()})
            times = {name: 1000 * each for name, each in seconds.items()}
        except EngineError as error:  # The usual shapes are ones that the engine must take.
            failure = f"It fails on {describe(feed)}. {error}"
            results = [replace(x, status="failed", reason=failure) if x.status == "match" else x for x in results]
        return Proof(
            model=self.path,
            runtime=self.target.label,
            routes=tuple(replace(each, milliseconds=times.get(each.name)) for each in results),
            cases=len(numbers),
            reference=manifest.reference,
            simulated_snr_db=self._against_float({index: self.cases[index].simulated for index in numbers}),
            baseline=baseline if "float" in times else None,
            baseline_milliseconds=times.get("float"),
            timed=describe(feed) if times else None,
            notes=tuple(self.notes),
        )

    def with_engines_kept(self, proof: Proof, folder: Path) -> Proof:
        """Copy the engines that match into ``folder``."""
        paths = {route.name: self.built[route.name].path for route in proof.routes if route.status == "match"}
        with staged(folder) as scratch:
            for path in paths.values():
                shutil.copyfile(path, scratch / path.name)
        routes = [replace(x, engine=folder / paths[x.name].name) if x.name in paths else x for x in proof.routes]
        note = f"The engines take these (min, opt, max) shapes: {self.profile}."
        return replace(proof, routes=tuple(routes), notes=(*proof.notes, *[note] * bool(paths and self.profile)))

    def _take_profile(self, runner: TensorRtRunner, engine: Path) -> None:
        case = self.cases[0]
        if {*runner.input_names} != case.inputs.keys() or {*runner.output_names} != case.simulated.keys():
            raise ConfigError(f"'{engine}' has other inputs or outputs than '{self.path}'. Build it from that export.")
        self.profile = {name: bounds for name, bounds in runner.profile().items() if name in self.profile}

    def _layers(self, runner: Runner) -> tuple[Layer, ...]:
        try:
            return runner.layers()
        except EngineError as error:
            self.notes.append(f"The layers are not listed. {error}")
            return ()

    def _against_float(self, found: Mapping[int, Arrays]) -> float | None:
        return snr([(x, outputs[name]) for i, outputs in found.items() for name, x in self.cases[i].exact.items()])


def compare(case: Case, number: int, found: Arrays, is_table: bool = False) -> list[Check]:
    """Return the verdict on each output that a runtime has ``found`` for a case."""
    limits = case.table_limits if is_table else case.limits
    return [judge(name, number, expected, limits[name], found[name]) for name, expected in case.expected.items()]


def status_of(checks: Sequence[Check], case: Case) -> Status:
    """Return "match" only if each float output was judged. Integers that cannot be, like one argmax, may ride along."""
    if any(check.fault for check in checks):
        return "mismatch"
    judged = {check.output for check in checks if check.decisive}
    floats = {name for name, x in case.simulated.items() if x.dtype.kind == "f" and x.size}
    return "match" if judged and floats <= judged else "undecided"
