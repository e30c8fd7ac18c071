"""The command line for the models of Hugging Face's transformers."""

import fxquant.integrations.transformers  # noqa: F401 (It says so if transformers is missing.)
