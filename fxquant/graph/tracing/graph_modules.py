"""Turns the GraphModules in a float model into ordinary modules, whose class can be extended and pickled."""

import copyreg
import functools

from torch import fx, nn

from fxquant.graph.origin import arguments_of, set_arguments
from fxquant.graph.program import Program, copy_graph, graph_module
from fxquant.utils.modules import plain_attributes

GRAPH_STATE = frozenset(plain_attributes(graph_module(fx.Graph())))


class _GraphClass(type):
    """The class of a module that was a GraphModule. Pickle makes it again from its programs."""

    programs: tuple[Program, ...]


def _graph_class(name: str, programs: tuple[Program, ...]) -> _GraphClass:
    """Return a module class that runs the first program, or in train mode the second if there is one."""

    def by_mode(self: nn.Module, *args: object, **kwargs: object) -> object:
        return (programs[1] if self.training else programs[0]).run(self, *args, **kwargs)

    forward = programs[0].run if len(programs) == 1 else functools.wraps(programs[0].run)(by_mode)
    return _GraphClass(name, (nn.Module,), {"forward": forward, "programs": programs})


copyreg.pickle(_GraphClass, lambda cls: (_graph_class, (cls.__name__, cls.programs)))


def replace_graph_modules(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, fx.GraphModule) and "_live" not in vars(module):
            state = vars(module)
            # torchvision's feature extractors switch between two graphs.
            graphs = [state.pop(name) for name in ("eval_graph", "train_graph") if name in state] or [module.graph]
            graphs = [copy_graph(each) for each in graphs]
            if len(graphs) == 2 and _merge_modes(*graphs):
                graphs.pop()
            for name in GRAPH_STATE:
                state.pop(name, None)
            module.__class__ = _graph_class(type(module).__name__, tuple(map(Program, graphs)))  # type: ignore[assignment]


def _merge_modes(evaluation: fx.Graph, training: fx.Graph) -> bool:
    """Make the first graph serve both modes if they differ only in training flags, and return whether they do."""
    pairs = list(zip(evaluation.nodes, training.nodes, strict=False))
    flags: dict[fx.Node, set[int]] = {}
    for node, other in pairs:
        mine, theirs = arguments_of(node), arguments_of(other)
        if (node.op, node.target, len(mine)) != (other.op, other.target, len(theirs)):
            return False
        differing = {index for index, each in enumerate(mine) if str(each) != str(theirs[index])}
        if any(mine[index] is not False or theirs[index] is not True for index in differing):
            return False
        if differing:
            flags[node] = differing
    for node, differing in flags.items():
        with evaluation.inserting_before(node):
            mode = evaluation.create_node("get_attr", "training")
        set_arguments(node, dict.fromkeys(differing, mode))
    return True
