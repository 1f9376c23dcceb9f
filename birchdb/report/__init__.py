"""The HTML report and its charts. Only a program that asks for one imports this package."""

from birchdb.errors import import_extra

import_extra("matplotlib", "report")
import_extra("jinja2", "report")
