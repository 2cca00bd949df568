"""Language and image+text models: fine-tuning on chats and text."""

from pimm.utils.discovery import import_package

import_package(__name__)
