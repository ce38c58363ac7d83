"""What quantization gives the user, and its saved form."""

from fxq.model.quantized import PartlyQuantizedModel, QuantizedModel, _call

__all__ = ["PartlyQuantizedModel", "QuantizedModel", "_call"]  # earlier pickles name them here
