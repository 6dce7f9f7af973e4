site_name: vllm-spyre
strict: true
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: index.md
  - Getting started:
      - Install: install.md
      - A retrieval and agent service: retrieval.md
      - Moving from IBM's plugins: migrating.md
  - What is served:
      - Features: features.md
      - Models: models.md
      - Embeddings and reranking: pooling.md
      - Images: vision.md
      - Grammars: grammars.md
      - Fine-tunes: adapters.md
      - Faster answers with drafts: speculation.md
  - Sizing:
      - How many cards?: sizing.md
      - Known-good limits: limits.md
      - Planning card time: planning.md
      - Traces: traces.md
  - On cards:
      - Installing for a card: card-install.md
      - Running on Spyre: spyre.md
      - Batching and padding: batching.md
      - Several cards: parallel.md
      - Deployment: deployment.md
  - For several teams:
      - Fair shares and priorities: fairness.md
      - Tenants: tenants.md
  - Reference:
      - Settings: settings.md
      - The command line: cli.md
      - Metrics: metrics.md
      - Troubleshooting: troubleshooting.md
      - Performance on the CPU: performance.md
      - Security: security.md
      - Reliability: reliability.md
      - What stays stable: stability.md
  - Development:
      - Architecture: architecture.md
      - Contributing: contributing.md
