import pytest

import legato


@pytest.fixture
def legalize_for(tmp_path):
    """Legalizes an ONNX model for a target that is given as the text of its file."""

    def legalize(text, model, **options):
        (path := tmp_path / "target.toml").write_text(text)
        result = legato.load(model).legalize(path, **options)
        if options.get("split"):
            return {name: part.to_onnx() for name, part in result.items()}
        return result.to_onnx()

    return legalize
