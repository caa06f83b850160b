# Zensical reads this file. `make docs` copies the pages to build/manual, in the layout that their
# links assume.
site_name: Paceline
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
strict: true

theme:
  font: false # the pages load nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's anchors, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

validation:
  invalid_links: true
  invalid_link_anchors: true

nav:
  - Overview: README.md
  - docs/tutorial.md
  - Move a job over:
      - docs/launchers.md
      - docs/trainers.md
      - docs/frameworks.md
  - Run jobs:
      - docs/running.md
      - docs/job-files.md
      - docs/watching.md
      - docs/trackers.md
      - docs/notices.md
      - docs/nodes.md
  - Survive failures:
      - docs/restarts.md
      - docs/resuming.md
      - docs/snapshots.md
      - docs/failures.md
      - docs/hangs.md
      - docs/divergence.md
      - docs/warm-start.md
  - Use a cluster:
      - docs/remote.md
      - docs/ssh.md
      - docs/slurm.md
      - docs/kubernetes.md
      - docs/oci.md
      - docs/sagemaker.md
      - docs/flyte.md
  - Do more:
      - docs/train.md
      - docs/measuring.md
      - docs/python.md
      - examples/README.md
  - Look something up:
      - docs/troubleshooting.md
      - docs/reference.md
      - docs/glossary.md
      - docs/benchmarks.md
      - docs/tested.md
      - docs/formats.md
      - CHANGELOG.md
  - Contribute:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/protocol.md
      - docs/backends.md
