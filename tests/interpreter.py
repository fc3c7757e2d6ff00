"""Spares Triton's interpreter two chores that change no result, and that take most of its time."""

from dataclasses import replace

from triton.runtime import interpreter


def patch_the_language_once_a_launch():
    """It would scan and patch `triton.language` again at every call of one kernel function from another."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_for_a_new_module(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_unpatched(*arguments, **options):
        patched.clear()  # the last launch undid its patches
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_for_a_new_module, launch_unpatched


def skip_unused_overflow_checks():
    """It would repeat integer arithmetic in 64 bits, for assertions that only its debug mode makes."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
