"""Turn a page into text with granite-docling: python examples/page_to_text.py [IMAGE]

With no image, it draws a page of its own.
"""

import sys

from PIL import Image, ImageDraw, ImageFont
from vllm import LLM

MODEL = "ibm-granite/granite-docling-258M"
INSTRUCTION = "Convert this page to docling."


def draw_page() -> Image.Image:
    page = Image.new("RGB", (1024, 512), "white")
    write = ImageDraw.Draw(page).text
    write((60, 50), "Harbour Report", "black", ImageFont.load_default(52))
    body = "Twelve ships arrived in March, and nine left.\nThe north pier reopens on 4 May."
    write((60, 170), body, "black", ImageFont.load_default(30), spacing=14)
    return page


if __name__ == "__main__":
    page = Image.open(sys.argv[1]) if len(sys.argv) > 1 else draw_page()
    content = [{"type": "image_pil", "image_pil": page}, {"type": "text", "text": INSTRUCTION}]
    llm = LLM(MODEL)
    # These keep the special tokens that mark the layout: DocTags, which the docling package reads.
    params = llm.get_default_sampling_params()
    params.temperature, params.max_tokens = 0, 4096
    (reply,) = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    print(reply.outputs[0].text)
    llm.llm_engine.engine_core.shutdown()
