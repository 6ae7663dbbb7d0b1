# Container images and the archive; see docs/guides/install.md.

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
TAG ?= $(VERSION)
IMAGES ?= learner actor env-server python

.PHONY: images push dist test-images test-dist

# IMAGES may also name learner-cuda and actor-cuda, or learner-cuda12 and actor-cuda12. ARGS go to the engine's `build`.
images:
	scripts/images.sh build $(or $(REGISTRY),localhost) $(TAG) $(IMAGES) -- $(ARGS)

push:
	$(if $(REGISTRY),,$(error set REGISTRY to where the images go, such as registry.example.com/team))
	$(MAKE) images
	scripts/images.sh push $(REGISTRY) $(TAG) $(IMAGES)

dist: libtorch
	scripts/dist.sh dist/troupe-$(VERSION)$$(bash -c '. scripts/libtorch-version.sh; build_suffix "$${LIBTORCH:-.libtorch}"').tar.gz

# Builds the images without a registry, and trains as the Compose file says. It needs root on Debian.
test-images: build
	BIN=$(BIN) scripts/test-images.sh

test-dist: build
	BIN=$(BIN) scripts/test-dist.sh
