version: 1
tenants:
  chat:
    keys: [chat-key-0123456789, chat-key-9876543210]
    weight: 3
    highest_priority: -10
    cache_group: support
  batch:
    key_digests:
      - ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad  # of "abc"
    weight: 0.5
    highest_priority: 10
    max_concurrent_requests: 64
    tokens_per_minute: 200_000
  platform:
    keys:
      - "01234567890123456789"
    load_adapters: true
    operator: true
