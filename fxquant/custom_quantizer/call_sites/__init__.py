"""The quantizers of untraced code. Each call of a layer or product there is a *call site*, planned when first seen."""

from fxquant.custom_quantizer.call_sites.site import Site
from fxquant.custom_quantizer.call_sites.sites import FunctionSites, LayerSites, Sites

__all__ = ["FunctionSites", "LayerSites", "Site", "Sites"]
