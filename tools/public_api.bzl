"""Gives dependents the public headers of some libraries, and all their code."""

def _public_api(ctx):
    whole = cc_common.merge_cc_infos(cc_infos = [dep[CcInfo] for dep in ctx.attr.deps])
    used = whole.compilation_context
    headers = [
        header
        for header in used.headers.to_list()
        if header.owner.workspace_name != ctx.label.workspace_name or "/internal/" not in header.short_path
    ]
    return [CcInfo(
        compilation_context = cc_common.create_compilation_context(
            headers = depset(headers),
            includes = used.includes,
            quote_includes = used.quote_includes,
            system_includes = used.system_includes,
            defines = used.defines,
        ),
        linking_context = whole.linking_context,
    )]

public_api = rule(
    implementation = _public_api,
    doc = "Including a header under an internal/ folder is then an error.",
    attrs = {"deps": attr.label_list(providers = [CcInfo])},
)
