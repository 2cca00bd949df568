"""The fields that pimm serves. Each is a package whose import registers its classes, and none imports another."""
