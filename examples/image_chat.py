"""Ask a running server about an image: python examples/image_chat.py IMAGE QUESTION [URL]"""

import base64
import mimetypes
import os
import sys
from pathlib import Path

from openai import OpenAI

if len(sys.argv) < 3:
    sys.exit(__doc__)
image, question = Path(sys.argv[1]), sys.argv[2]
url = sys.argv[3] if len(sys.argv) > 3 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("VLLM_API_KEY", "none"))

kind, _ = mimetypes.guess_type(image)
data = base64.b64encode(image.read_bytes()).decode()
content = [
    {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}},
    {"type": "text", "text": question},
]
reply = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": content}],
    temperature=0,
    max_tokens=40,
)
print(reply.choices[0].message.content)
