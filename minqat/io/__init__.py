"""Files: atomic writes, safetensors, and DuckDB."""
