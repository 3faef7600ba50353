_target_: mada.objective.source_only.SourceOnly
