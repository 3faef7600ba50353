"""Template rendering and data URIs for the HTML pages."""

import base64
import io
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image
from torch import Tensor


def render_template(template_name: str, **context: object) -> str:
    """Render one of this package's Jinja templates, with autoescaping."""
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template_name).render(context)


def encode_image_uri(image: Image.Image | Tensor) -> str:
    """Encode a PIL image, or a uint8 tensor of shape (channels, height, width), as a JPEG data URI."""
    if isinstance(image, Tensor):
        image = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
    buffer = io.BytesIO()
    image.save(buffer, format="jpeg", quality=85)
    return encode_data_uri("image/jpeg", buffer.getvalue())


def encode_data_uri(media_type: str, content: bytes) -> str:
    """Encode ``content`` as a base64 data URI."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
