"""The quick tier, for everyday work: `pytest -m quick`.

Each package has a list of test files, or of single tests as FILE::TEST. Choose tests that check much in little time,
and that start no process or server. All of them together should stay well under two minutes on two cores.
"""

QUICK = {
    "algorithms": [
        "algorithms/test_against_pyg.py::test_gradients_at_fanout_all",
        "algorithms/test_propagated.py::test_models_without_edges_in_their_steps",
        "algorithms/test_propagated.py::test_correct_and_smooth",
    ],
    "cli": ["cli/test_commands.py::test_import_info_train_predict", "release/test_surface.py::test_flags"],
    "coarsening": ["coarsening/test_training.py::test_the_loss_is_that_of_the_training_nodes_at_their_coarse_nodes"],
    "comparison": [
        "comparison/test_compare.py::test_variants_keep_the_baselines_batches_and_seed",
        "comparison/test_compare.py::test_mistakes_are_refused_before_any_run",
    ],
    "datasets": [
        "datasets/test_sources.py::test_npz_layouts_are_symmetrised_unless_directed",
        "datasets/test_ogb.py::test_csv_equals_ogbs_reader",
        "tables/test_columns.py",
    ],
    "distributed": ["distributed/test_launch.py::test_what_cannot_be_launched_is_refused"],
    "embeddings": ["embeddings/test_training.py::test_training_follows_sparse_adam"],
    "engine": [
        "engine/test_items.py",
        "training/test_out_of_memory.py::test_a_sampler_that_runs_out_in_mid_epoch_loses_no_step",
    ],
    "graph": [
        "graph/test_graph.py",
        "graph/test_typed.py::test_counts_by_type",
        "release/test_stored.py::test_a_graph_opens",
    ],
    "hardware": [
        "hardware/test_placement.py::test_the_cache_holds_the_hottest_rows_and_only_misses_travel",
        "hardware/test_workspace.py",
        "hardware/test_capture.py::test_a_replay_samples_the_hosts_blocks",
    ],
    "inference": [
        "algorithms/test_fooling.py",
        "training/test_trainer.py::test_inference_computes_only_the_nodes_that_it_needs",
    ],
    "kernels": ["kernels/test_arithmetic.py"],
    "partitioning": ["sampling/test_partition.py::test_reordering_keeps_every_id"],
    "planning": [
        "planning/test_plan.py::test_batches_estimated_from_degrees_are_near_those_drawn",
        "planning/test_plan.py::test_counts_give_a_reference_batch_and_a_place_on_a_small_card",
        "algorithms/test_cost.py::test_flops_of_a_sampled_step_by_hand",
    ],
    "sampling": ["sampling/test_neighbor.py", "sampling/test_edge_ids.py"],
    "sparse": ["sparse/test_representations.py::test_all_give_pygs_logits_and_gradients"],
    "storage": [
        "storage/test_pyg_stores.py::test_rows_are_fetched_as_needed_with_the_same_losses",
        "storage/test_streaming.py::test_inference_is_exact_and_batches_are_where_no_edge_is_lost",
    ],
    "tasks": ["training/test_tasks.py", "links/test_splits.py", "links/test_scores.py::test_scores_of_pairs_are_ogbs"],
    "training": [
        "training/test_trainer.py::test_full_graph_training_follows_a_plain_pyg_loop",
        "training/test_checkpoints.py::test_a_run_that_crashes_again_and_again_ends_as_an_unbroken_one",
        "release/test_training.py",
    ],
}
ENTRIES = {f"tests/{entry}" for entries in QUICK.values() for entry in entries} | {"tests/test_quick.py"}


def is_quick(node_id):
    test = node_id.partition("[")[0]
    return test in ENTRIES or test.partition("::")[0] in ENTRIES
