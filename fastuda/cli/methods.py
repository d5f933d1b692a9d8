from fastuda.cli import options


def methods(plugin: options.Plugins = None) -> None:
    """List the methods, the terms and their options."""
    from fastuda.methods import Method
    from fastuda.methods.plugins import load_plugins
    from fastuda.methods.registry import known_terms

    load_plugins(plugin or ())
    print("Join terms with +, as in --method mcc+leco, and change an option with --set ncl.k=3.")
    print("Every term also has `start`: the fraction of the steps before it begins (default: warmup).")
    print("\nsource: No adaptation: the source's cross-entropy alone, which every method includes.")
    for name, term in known_terms().items():
        alone = " (stands alone)" if issubclass(term, Method) else ""
        print(f"\n{name}{alone}: {(term.__doc__ or '').strip().partition(chr(10))[0]}")
        for option, field in term.Options.model_fields.items():
            if option != "start":
                setting = f"{name}.{option}={str(field.default).lower()}"
                frozen = f"({term.frozen_defaults[option]} if frozen)" if option in term.frozen_defaults else None
                print(f"  {setting:<24}{' '.join(filter(None, [field.description, frozen]))}".rstrip())
