from fxquant.deploy.edit import Editor
from fxquant.deploy.passes.half import HalfPrecisionPass


def to_half(editor: Editor) -> None:
    HalfPrecisionPass()(editor.model)
