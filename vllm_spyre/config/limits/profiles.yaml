# Limits that IBM has published as known to work on cards. docs/limits.md explains the format.
version: 1
profiles:
  - name: granite-3.3-8b
    match: &granite_3_8b
      {layers: 40, hidden_size: 4096, intermediate_size: 12800, vocab_size: 49159, fp8_weights: false}
    continuous: &granite_8b_continuous
      - &one_card {cards: 1, max_model_len: 3072, max_batch: 16}
      - {cards: 1, max_model_len: 8192, max_batch: 4}
      - {cards: 2, max_model_len: 8192, max_batch: 4}
      - &four_cards
        cards: 4
        max_model_len: 32768
        max_batch: 32
        max_volume: 131072
        num_blocks: 8192
        variables: &big_buffers {FLEX_HDMA_P2PSIZE: "268435456", FLEX_HDMA_COLLSIZE: "33554432"}
    static: &granite_8b_static
      - {cards: 1, prompt_len: 2048, new_tokens: 1024, batch_size: 16}
      - {cards: 4, prompt_len: 6144, new_tokens: 2048, batch_size: 1, variables: *big_buffers}
      - {cards: 4, prompt_len: 7168, new_tokens: 1024, batch_size: 4, variables: *big_buffers}

  - name: granite-4-8b
    match: {<<: *granite_3_8b, vocab_size: 100352}
    continuous: *granite_8b_continuous
    static: *granite_8b_static

  - name: granite-3.3-8b-fp8
    match: {<<: *granite_3_8b, fp8_weights: true}
    continuous: &fp8_continuous
      - *one_card
      - *four_cards
      - {<<: *four_cards, max_model_len: 16384, max_batch: 4}

  - name: granite-4-8b-fp8
    match: {<<: *granite_3_8b, vocab_size: 100352, fp8_weights: true}
    continuous: *fp8_continuous

  - name: llama-3.1-8b
    match:
      {layers: 32, hidden_size: 4096, intermediate_size: 14336, vocab_size: 128256, fp8_weights: false}
    continuous: *fp8_continuous

  - name: granite-4.1-30b
    match: {layers: 64, hidden_size: 4096, vocab_size: 100352, fp8_weights: false}
    continuous:
      - {<<: *four_cards, num_blocks: 2080}

  - name: granite-swa-20b
    match: {architecture: GraniteSWAForCausalLM, layers: 44, hidden_size: 4096, fp8_weights: false}
    continuous:
      - *four_cards

  - name: granite-vision-3.3-2b
    match: {architecture: LlavaNextForConditionalGeneration, layers: 40, hidden_size: 2048}
    continuous:
      - {cards: 1, max_model_len: 8192, max_batch: 16}
      - {cards: 2, max_model_len: 16384, max_batch: 16, max_volume: 131072}
      - *four_cards

  - name: mistral-small-3.2-24b
    match:
      {architecture: Mistral3ForConditionalGeneration, layers: 40, hidden_size: 5120, intermediate_size: 32768}
    hosts: &not_on_z [x86_64, ppc64le]
    continuous:
      - {cards: 2, max_model_len: 8192, max_batch: 32}
      - *four_cards

  - name: ministral-3-8b
    match: {architecture: Mistral3ForConditionalGeneration, layers: 34, hidden_size: 4096}
    continuous: &ministral_continuous
      - {cards: 1, max_model_len: 4096, max_batch: 32}
      - *four_cards

  - name: ministral-3-14b
    match:
      {architecture: Mistral3ForConditionalGeneration, layers: 40, hidden_size: 5120, intermediate_size: 16384}
    continuous: *ministral_continuous

  - name: granite-embedding-125m-english
    match: {architecture: RobertaModel, layers: 12, hidden_size: 768, vocab_size: 50265}
    static: &pooling_512
      - {cards: 1, prompt_len: 512, batch_size: 64}

  - name: granite-embedding-30m-english
    match: {architecture: RobertaModel, layers: 6, hidden_size: 384, vocab_size: 50265}
    static: *pooling_512

  - name: granite-embedding-278m-multilingual
    match: {architecture: XLMRobertaModel, layers: 12, hidden_size: 768, vocab_size: 250002}
    static: *pooling_512

  - name: granite-embedding-107m-multilingual
    match: {architecture: XLMRobertaModel, layers: 6, hidden_size: 384, vocab_size: 250002}
    static: *pooling_512

  # Only the stored dtype tells this one from the next.
  - name: multilingual-e5-large-instruct
    match: &e5_large_instruct
      architecture: XLMRobertaModel
      layers: 24
      hidden_size: 1024
      parameters: 558840832  # of the backbone, with 514 positions
      checkpoint_dtype: float16
    hosts: *not_on_z
    static:
      - {cards: 1, prompt_len: 512, batch_size: 4}

  - name: multilingual-e5-large
    match: {<<: *e5_large_instruct, checkpoint_dtype: float32}
    hosts: *not_on_z
    static: *pooling_512

  - name: bge-reranker-large
    match: &bge_reranker
      {architecture: XLMRobertaForSequenceClassification, layers: 24, parameters: 558840832}
    hosts: *not_on_z
    static: *pooling_512

  - name: bge-reranker-v2-m3
    match: {<<: *bge_reranker, parameters: 566705152}  # 8194 positions
    hosts: *not_on_z
    static:
      - {cards: 1, prompt_len: 8192, batch_size: 1}

  - name: all-roberta-large-v1
    match: {architecture: RobertaForMaskedLM, layers: 24, hidden_size: 1024, vocab_size: 50265}
    static:
      - {cards: 1, prompt_len: 128, batch_size: 8}
