from pathlib import Path

from fxquant.runtime import editor
from fxquant.runtime.onnx_files import save_model


class Editor(editor.Editor):
    def save(self, path: Path) -> None:
        save_model(self.model, path)
