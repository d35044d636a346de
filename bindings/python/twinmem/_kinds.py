import enum


class TensorKind(str, enum.Enum):
    """What a tensor is for. Each member equals its text, so `kind == "weight"` works too."""

    # In the order of the C++ enum.
    WEIGHT = "weight"
    GRADIENT = "gradient"
    OPTIMIZER_STATE = "optimizer_state"
    OTHER = "other"
    ACTIVATION = "activation"

    def __str__(self) -> str:
        return self.value
