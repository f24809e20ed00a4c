"""Split a chat model's decoder into the stages of a pipeline for onnxruntime-genai."""
