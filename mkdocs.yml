site_name: vllm-spyre
strict: true
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: index.md
  - Install: install.md
  - Jobs:
      - Chat, with tools: chat.md
      - Retrieval: retrieval.md
      - Documents: vision.md
      - A guard beside the model: guard.md
      - A night's batch: batch.md
      - Several tenants: tenants.md
      - Faster answers with drafts: speculation.md
      - A fleet: fleet.md
      - Moving from IBM's plugins: migrating.md
  - Going to production:
      - Sizing: sizing.md
      - Security: security.md
      - Installing for a card: card-install.md
      - Running on Spyre: spyre.md
      - Deployment: deployment.md
      - Batching and padding: batching.md
  - What is served:
      - Features: features.md
      - Models: models.md
      - Embedders and rerankers: pooling.md
      - LoRA adapters: adapters.md
  - Reference:
      - Settings: settings.md
      - Known-good limits: limits.md
      - The command line: cli.md
      - Traces and costs files: traces.md
      - Metrics: metrics.md
      - Troubleshooting: troubleshooting.md
      - Performance on the CPU: performance.md
      - Reliability: reliability.md
      - What stays stable: stability.md
  - Development:
      - Architecture: architecture.md
      - Contributing: contributing.md
