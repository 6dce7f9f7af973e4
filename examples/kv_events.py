"""Print the KV events that an engine has published: python examples/kv_events.py REPLAY_ENDPOINT

A router subscribes to the live events, and asks the replay socket for those that it missed.
"""

import sys

import msgspec
import zmq

FROM_THE_START = (0).to_bytes(8, "big")

if len(sys.argv) != 2:
    sys.exit(__doc__)
with zmq.Context() as context, context.socket(zmq.DEALER) as replay:
    replay.linger = 0
    replay.connect(sys.argv[1])
    replay.send_multipart([b"", FROM_THE_START])
    if not replay.poll(timeout=30_000):
        sys.exit(f"No engine answers at {sys.argv[1]}.")
    while batch := replay.recv_multipart()[-1]:  # an empty one ends the replay
        for event in msgspec.msgpack.decode(batch)[1]:
            blocks, tokens = event.get("block_hashes", []), event.get("token_ids", [])
            print(f"{event['type']}: {len(blocks)} blocks, {len(tokens)} tokens")
