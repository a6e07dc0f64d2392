"""The prediction methods. Each implements `protocol.Predictor` and is listed in `registry`."""
