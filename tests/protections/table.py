"""The faults that users of such software report most. For each: twoam's protections, and the test of each."""

from typing import NamedTuple


class Removal(NamedTuple):
    """Replacing `text` in `path` takes a protection away, and `test` must then fail."""

    path: str
    text: str
    replacement: str
    test: str


CORE, RUNTIME, AGENT = "core/twoam/", "runtime/twoam_runtime/", "agent/twoam_agent/"
GUARD, SCHEDULE, STEP = (f"{RUNTIME}control/{name}.py" for name in ("guard", "schedule", "step"))
BUILD = f"{RUNTIME}engines/trt_build.py"
JOINTS = f"{RUNTIME}control/limiters/joints.py"
TELEOP = f"{RUNTIME}control/teleop.py"
TRAIN = "train/twoam_train/"

FAULTS = {
    "a wrong calibration puts every label in the wrong place": [
        Removal(
            f"{RUNTIME}cameras/optics.py",
            "if stored.sensor != now:",
            "if False:",
            "calibration/test_command.py::test_a_recording_calibrates_and_only_its_own_camera_and_mode_may_use_the_file",
        ),
        Removal(
            f"{RUNTIME}calibration/capture.py",
            "first.hand_s + STILL_S <= moment.picture_s <= moment.hand_s + AHEAD_S",
            "True",
            "calibration/test_command.py::test_a_pose_is_taken_once_and_only_when_its_picture_is_known_to_show_it",
        ),
        Removal(
            f"{RUNTIME}calibration/judge.py",
            "not (self.doubt_m <= MAX_DOUBT_M and self.doubt_deg <= MAX_DOUBT_DEG)",
            "False",
            "calibration/test_fit.py::test_poses_that_agree_perfectly_and_leave_the_lens_open_are_refused",
        ),
    ],
    "the gripper acts before a slowed arm has arrived": [
        Removal(
            GUARD,
            "not (waits and note) or all(arrivals)",
            "True",
            "control/test_pace.py::test_the_gripper_opens_once_where_the_chunk_put_it_at_any_limit",
        ),
        Removal(
            SCHEDULE,
            "if pending.last_played is not None",
            "if False",
            "control/test_pace.py::test_a_chunk_from_before_the_gripper_opened_does_not_close_it_again",
        ),
    ],
    "joint targets take the hand out of the workspace": [
        Removal(
            JOINTS,
            "velocity = self._safest(track, velocity, note)",
            "pass",
            "control/test_joints.py::test_no_limit_breaks_under_hostile_chunks[default-positions-2000]",
        ),
    ],
    "a served Agent drops its load, or mixes up episodes": [
        Removal(
            f"{RUNTIME}serve/arm.py",
            "self._held[place] = self._grip(part, span, place)",
            "pass",
            "protocols/test_agent.py::test_with_no_command_the_arm_stays_put_and_keeps_what_it_holds[Paper]",
        ),
        Removal(
            f"{RUNTIME}serve/openpi.py",
            "mark is None and episode.arm.was_reset(read)",
            "False",
            "protocols/test_agent.py::test_one_openpi_connection_and_one_prompt_get_a_new_agent_for_each_episode[Paper]",
        ),
        Removal(
            f"{RUNTIME}serve/vla_eval.py",
            "if not self._has_begun:",
            "if False:",
            "protocols/test_agent.py::test_vla_evals_episodes_are_its_messages_and_a_reconnection_does_not_restart_the_count",
        ),
    ],
    "a peer's robot is given actions of another kind or rate": [
        Removal(
            f"{RUNTIME}serve/adapter.py",
            "if nearest.misfit:",
            "if False:",
            "protocols/test_embodiments.py::test_a_droid_client_is_refused_a_policy_that_would_move_it_wrongly",
        ),
    ],
    "a checkpoint that is not what was evaluated": [
        Removal(
            f"{CORE}bundle.py",
            "if found[name] != known",
            "if False",
            "core/test_bundle.py::test_every_damaged_or_missing_file_is_named",
        ),
        Removal(
            f"{CORE}bundle.py",
            "if actual.get(name) != sealed.get(name)",
            "if False",
            "core/test_bundle.py::test_a_change_to_any_manifest_field_is_refused_and_named",
        ),
    ],
    "bad statistics skip normalisation": [
        Removal(
            f"{CORE}codec.py",
            "if len(stats.offset) != width",
            "if False",
            "core/test_encoding.py::test_bad_statistics_are_refused",
        ),
        Removal(
            f"{CORE}spec.py",
            "not all(map(math.isfinite, self.offset + self.scale))",
            "False",
            "core/test_encoding.py::test_bad_statistics_are_refused",
        ),
        Removal(
            f"{CORE}codec.py",
            "where=self._scale > 0",
            "where=True",
            "core/test_encoding.py::test_a_constant_dimension_stays_constant",
        ),
    ],
    "the arm jumps at chunk seams": [
        Removal(
            SCHEDULE,
            "chunk[pending.consumed :",
            "chunk[0 :",
            "control/test_schedule.py::test_the_splice_neither_skips_nor_repeats_an_action",
        ),
        Removal(
            SCHEDULE,
            "if pending.consumed and (played",
            "if False and (played",
            "control/test_schedule.py::test_seams_stay_bounded_with_a_lagging_arm",
        ),
    ],
    "mirrored, BGR or twice-rotated images": [
        Removal(
            f"{CORE}images.py",
            "if spec.mirror_images:",
            "if True:",
            "core/test_encoding.py::test_a_point_lands_on_its_marker_in_the_models_pixels_and_in_the_overlay",
        ),
        Removal(
            "sim/twoam_sim/render.py",
            "renderer.render())",
            "renderer.render()[:, ::-1])",
            "sim/test_against_libero.py::test_views_are_liberos_turned_upright_and_not_mirrored",
        ),
        Removal(
            f"{RUNTIME}serve/adapter.py",
            "image[:, ::-1] if self._mirrors else image",
            "image",
            "protocols/test_adapters.py::test_images_state_hints_and_actions_are_converted_at_the_edge",
        ),
        Removal(
            f"{RUNTIME}cameras/video.py",
            '"rgb24"',
            '"bgr24"',
            "cameras/test_stream.py::test_a_video_plays_upright_in_a_loop_no_faster_than_its_rate",
        ),
        Removal(
            f"{RUNTIME}cameras/stream.py",
            "-view.rotate_deg // 90",
            "-view.rotate_deg // 45",
            "cameras/test_stream.py::test_turns_clockwise_then_crops_as_pillow_does",
        ),
    ],
    "a StarVLA run exports as another model": [
        Removal(
            "model/twoam_model/families/qwen_flow/starvla/run.py",
            "_over(full, read)",
            "read",
            "model/test_starvla.py::test_a_state_that_only_the_full_config_names_is_imported",
        ),
        Removal(
            "model/twoam_model/families/qwen_flow/starvla/history.py",
            "if conflict or not self._may_assume:",
            "if conflict:",
            "model/test_starvla.py::test_another_robot_assumes_nothing",
        ),
    ],
    "the NVIDIA driver is too old for the CUDA libraries": [
        Removal(
            f"{RUNTIME}engines/__init__.py",
            "check_driver(engine)",
            "pass",
            "doctor/test_driver.py::test_the_doctor_a_build_and_a_load_all_check",
        ),
    ],
    "a Jetson install pulls in torch": [
        Removal(
            "pyproject.toml",
            '"numpy>=1.26",',
            '"numpy>=1.26", "torch",',
            "project/test_resolve.py::test_on_a_jetson",
        ),
        Removal(
            f"{RUNTIME}engines/memory.py",
            "import math",
            "import math, torch",
            "engines/test_build.py::test_the_build_needs_no_torch_and_a_killed_one_leaves_no_engine",
        ),
    ],
    "an engine drifts from one layer on": [
        Removal(
            "export/twoam_export/parity.py",
            "for name, error in stages.items()]",
            "for name, error in []]",
            "export/test_gate.py::test_a_graph_without_deepstack_fails_at_its_stage",
        ),
    ],
    "fp16 gives NaN with real weights": [
        Removal(
            "model/twoam_model/layers.py",
            "F.layer_norm(x.float(),",
            "F.layer_norm((x.half() if x.itemsize == 2 else x).float(),",
            "export/test_gate.py::test_activations_beyond_fp16s_range_pass_in_bf16",
        ),
        Removal(
            f"{RUNTIME}policy/local.py",
            "if not np.isfinite(normalised).all()",
            "if False",
            "engines/test_engines.py::test_a_bad_request_is_named_and_the_next_is_served",
        ),
        Removal(
            GUARD,
            "if not np.abs(actions).max() <= _LARGEST_FLOAT32",
            "if False",
            "control/test_guard.py::test_a_faulty_chunk_never_reaches_the_arm_and_latches",
        ),
    ],
    "streamed targets abort the arm": [
        Removal(
            GUARD,
            "if inputs.robot_fault is not None",
            "if False",
            "control/test_step.py::test_a_real_fault_stops_the_arm_and_latches_until_reset_and_resume",
        ),
        Removal(
            STEP,
            "if state.fault is not None and button in",
            "if False and button in",
            "control/test_step.py::test_a_real_fault_stops_the_arm_and_latches_until_reset_and_resume",
        ),
    ],
    "points come in another convention": [
        Removal(
            f"{AGENT}dialect.py",
            'pair[::-1] if self.dialect == "gemini" else pair, self',
            "pair, self",
            "agent/test_reply.py::test_each_dialect_lands_on_an_off_diagonal_target",
        ),
        Removal(
            f"{AGENT}dialect.py",
            "round(y * POINT_RANGE / height, 1)",
            "round(y * POINT_RANGE / width, 1)",
            "agent/test_reply.py::test_each_dialect_lands_on_an_off_diagonal_target",
        ),
    ],
    "replies are truncated, fenced or wrapped": [
        Removal(
            f"{AGENT}reply.py",
            "_THINKING_ENDS.split(text)[-1]",
            "text",
            "agent/test_reply.py::test_wrapped_replies_are_read",
        ),
        Removal(
            f"{AGENT}reply.py",
            'raise BadReply("the reply\'s JSON is cut short or malformed") from None',
            "return {}",
            "agent/test_reply.py::test_bad_replies_are_refused",
        ),
    ],
    "a newer MuJoCo breaks stored start states": [
        Removal(
            "sim/twoam_sim/mujoco_gl.py",
            'not in (["3", "2"], ["3", "3"])',
            "is None",
            "sim/test_files.py::test_a_mujoco_in_which_start_states_settle_elsewhere_is_refused",
        ),
    ],
    "rotation forms get confused": [
        Removal(
            f"{CORE}pose.py",
            "np.where(q[..., 3:] < 0, -q, q)",
            "q",
            "core/test_pose.py::test_a_path_across_pi_stays_short",
        ),
    ],
    "a foreign or truncated engine": [
        Removal(
            BUILD,
            " if hashlib.sha256(plan).digest() == digest else None",
            "",
            "engines/test_build.py::test_a_missing_or_truncated_engine_names_the_command_that_mends_it",
        ),
    ],
    "homing leaves the workspace": [
        Removal(
            f"{RUNTIME}run/reset_and_home.py",
            "if isinstance(self._robot, PlansHome):",
            "if False:",
            "run/test_homing.py::test_a_way_that_leaves_or_goes_further_out_is_refused_before_it_starts",
        ),
    ],
    "a restart drops the object, or hangs the gripper": [
        Removal(
            f"{RUNTIME}robots/franka/gripper.py",
            "self._state.is_grasped",
            "False",
            "franka/test_gripper.py::test_a_grip_that_is_found_is_kept_as_the_object_yields_and_not_taken_again",
        ),
        Removal(
            f"{RUNTIME}robots/franka/gripper.py",
            "time.monotonic() + DEADLINE_S",
            "math.inf",
            "franka/test_gripper.py::test_a_command_that_does_not_return_is_a_fault_and_one_that_does_is_none",
        ),
    ],
    "one bad frame closes a camera": [
        Removal(
            f"{RUNTIME}cameras/stream.py",
            "if arrived_s > give_up_s:",
            "if True:",
            "cameras/test_usb.py::test_a_corrupt_torn_or_garbled_frame_is_skipped_at_the_start_and_later",
        ),
    ],
    "the gripper blocks the arm": [
        Removal(
            f"{RUNTIME}robots/franka/gripper.py",
            "self._changed.notify()",
            "self._changed.notify(), self._wanted != self._closed and self._obey()",
            "franka/test_run.py::test_pick_and_place_lands_within_1_cm_and_the_slow_gripper_delays_no_tick",
        ),
    ],
    "published latency does not reproduce": [
        Removal(
            f"{RUNTIME}engines/memory.py",
            "stage_ms[stage] +=",
            'stage_ms["vision"] +=',
            "bench/test_bench.py::test_an_injected_delay_shows_in_its_own_stage",
        ),
    ],
    "other processes take the robot's link": [
        Removal(
            f"{CORE}wire/router.py",
            " or probe.connect_ex(path) != errno.ECONNREFUSED",
            "",
            "wire/test_serve.py::test_a_second_server_leaves_the_first_its_ipc_address",
        ),
        Removal(
            f"{CORE}wire/eviction.py",
            "(activity.urgent, place",
            "(place",
            "wire/test_limits.py::test_a_crowd_evicts_neither_an_urgent_client_nor_an_early_one",
        ),
        Removal(
            f"{CORE}wire/dealer.py",
            "return self._pid != os.getpid()",
            "return False",
            "wire/test_fork.py::test_a_request_in_flight_at_the_fork_stays_the_parents",
        ),
    ],
    "a socket wedges after a timeout": [
        Removal(
            f"{CORE}wire/client.py",
            "if header.request_id != self._request_id",
            "if False",
            "wire/test_link.py::test_the_reply_to_a_replaced_request_is_dropped_and_only_the_newest_runs",
        ),
        Removal(
            f"{CORE}wire/dealer.py",
            "socket.immediate = True",
            "socket.immediate = False",
            "wire/test_link.py::test_the_server_may_start_late_and_restart",
        ),
    ],
    "a frozen camera drives the arm": [
        Removal(
            GUARD,
            "if not is_fresh(captured_s, inputs.now_s, limits.frame_age_s)",
            "if False",
            "control/test_step.py::test_a_stale_input_holds_the_arm_within_half_a_second_names_its_source_and_recovers",
        ),
    ],
    "the console misleads its operator": [
        Removal(
            f"{RUNTIME}operator/console_link.py",
            "stale_s=stale_cameras(inputs, self._rules)",
            "stale_s={}",
            "operator/test_watched_run.py::test_a_hold_shows_a_dead_camera_and_keeps_the_count_of_a_dead_agent",
        ),
        Removal(
            STEP,
            "return self.rules.pacing.lockstep and not overruled",
            "return self.rules.pacing.lockstep",
            "control/test_step.py::test_in_lockstep_the_operator_is_obeyed_whatever_befalls_the_agent",
        ),
    ],
    "a shared recording holds a password": [
        Removal(
            f"{RUNTIME}recording/writer.py",
            "step=self._redact(entry.step)",
            "step=entry.step",
            "recording/test_redaction.py::test_no_value_that_twoam_does_not_know_is_recorded_or_quoted",
        ),
    ],
    "a camera is stretched": [
        Removal(
            f"{RUNTIME}run/runner.py",
            "check_cameras(contract, named, config.cameras)",
            "pass",
            "run/test_aspect.py::test_the_run_and_the_doctor_refuse_a_camera_of_another_shape",
        ),
    ],
    "old actions survive a reset": [
        Removal(
            SCHEDULE,
            "replace(self.pending, wanted=False)",
            "self.pending",
            "control/test_step.py::test_a_chunk_in_flight_across_a_reset_is_dropped",
        ),
        Removal(
            f"{RUNTIME}control/steering.py",
            "asked.episode != episode",
            "False",
            "control/test_step.py::test_a_command_in_flight_across_a_reset_is_dropped",
        ),
    ],
    "the engine build exhausts memory": [
        Removal(
            BUILD,
            "    _check_memory(bundle, pending)\n",
            "",
            "engines/test_build.py::test_too_little_memory_is_said_before_building",
        ),
        Removal(
            f"{CORE}files.py",
            "draft = Path(scratch, target.name)",
            "draft = target",
            "engines/test_build.py::test_the_build_needs_no_torch_and_a_killed_one_leaves_no_engine",
        ),
    ],
    "missing weights or a missing GPU only warn": [
        Removal(
            "model/twoam_model/weights.py",
            "if missing := expected.keys() - weights.keys()",
            "if missing := set()",
            "export/test_cli.py::test_a_bad_checkpoint_gets_one_clear_line_and_leaves_nothing",
        ),
        Removal(
            f"{RUNTIME}engines/__init__.py",
            'if bundle.manifest.device == "cuda"',
            "if False",
            "engines/test_engines.py::test_a_gpu_never_silently_becomes_the_cpu",
        ),
    ],
    "pickle or a bomb on an open port": [
        Removal(
            f"{RUNTIME}protocols/packing.py",
            "if values > MAX_VALUES or depth > MAX_DEPTH",
            "if False",
            "protocols/test_packing.py::test_pickles_and_bombs_are_refused",
        ),
        Removal(
            f"{RUNTIME}protocols/packing.py",
            " or not _NUMBERS.fullmatch(dtype)",
            "",
            "protocols/test_packing.py::test_pickles_and_bombs_are_refused",
        ),
        Removal(
            f"{CORE}wire/frames.py",
            "if frame[:4] != _PREFIX:",
            "if False:",
            "wire/test_link.py::test_garbage_is_refused_and_serving_goes_on",
        ),
        Removal(
            f"{CORE}wire/socket_options.py",
            "socket.maxmsgsize = MAX_FRAME_BYTES",
            "pass",
            "wire/test_limits.py::test_an_oversized_frame_is_refused",
        ),
        Removal(
            f"{CORE}wire/connection_limits.py",
            "connection.unread_bytes() > MAX_UNREAD_BYTES",
            "False",
            "wire/test_limits.py::test_a_message_of_endless_frames_is_cut_off_before_its_end",
        ),
    ],
    "the first action slams the arm": [
        Removal(
            f"{RUNTIME}control/limiters/pose.py",
            "moving.capped(velocity)",
            "velocity",
            "control/test_guard.py::test_a_distant_first_target_is_approached_within_limits_and_not_overshot",
        ),
    ],
    "the first inference takes seconds": [
        Removal(
            f"{RUNTIME}policy/local.py",
            "            self._replay_golden()",
            "            pass",
            "core/test_bundle.py::test_an_engine_that_misses_the_golden_sample_never_serves",
        ),
        Removal(
            f"{RUNTIME}cli/serve.py",
            "serve.bind(protocol, address, keys, agent).close()",
            "_early = serve.bind(protocol, address, keys, agent)",
            "wire/test_serve.py::test_the_port_opens_and_ready_is_said_only_after_warm_up",
        ),
    ],
    "a slow Agent's command outlives its scene": [
        Removal(
            f"{RUNTIME}control/steering.py",
            "round_s + limits.agent_silence_s, ",
            "",
            "control/test_lifetimes.py::test_a_slow_agent_is_followed_and_holds_the_arm_within_15_s_of_hanging",
        ),
        Removal(
            f"{RUNTIME}control/steering.py",
            "decision.command is None or self.outdated",
            "decision.command is None",
            "control/test_lifetimes.py::test_no_command_from_before_the_operator_stepped_in_is_followed_after",
        ),
    ],
    "a bundle changes under its policy": [
        Removal(
            f"{RUNTIME}policy/local.py",
            "self._files.check()  # A write may have begun meanwhile.",
            "pass",
            "engines/test_in_use.py::test_a_write_during_a_call_fails_that_call",
        ),
        Removal(
            f"{RUNTIME}policy/local.py",
            "if os.getpid() != self._process",
            "if False",
            "engines/test_in_use.py::test_a_forked_worker_is_told_to_load_its_own_and_the_parent_goes_on",
        ),
    ],
    "an imported checkpoint drives the wrong kind of action": [
        Removal(
            "model/twoam_model/prefix_lm/description.py",
            'part.mode == "velocity"',
            "False",
            "model/test_imports.py::test_what_is_missing_or_not_understood_is_named[are positions]",
        ),
    ],
    "the prompt is silently cut": [
        Removal(
            f"{AGENT}budget.py",
            "max(tokens, self._least_picture_tokens)",
            "tokens",
            "agent/test_servers.py::test_a_server_that_charges_the_same_for_any_picture_gets_prompts_that_fit",
        ),
        Removal(
            f"{AGENT}budget.py",
            "self.needed(prompt) <= self.context_tokens",
            "True",
            "agent/test_memory.py::test_500_rounds_stay_in_budget_and_keep_their_counts",
        ),
    ],
    "a training run is lost, or learns the wrong thing": [
        Removal(
            f"{TRAIN}trainer.py",
            "check_lengths(data.sentences, ",
            "check_lengths({}, ",
            "train/test_lost_work.py::test_an_instruction_that_is_too_long_is_found_before_the_first_step",
        ),
        Removal(
            f"{TRAIN}run_folder.py",
            " + copies * model_bytes",
            "",
            "train/test_saves.py::test_the_disk_must_have_room_for_the_checkpoints_that_will_be_kept",
        ),
        Removal(
            f"{TRAIN}lerobot_export/export.py",
            "if config.lerobot.max_tokens:",
            "if False:",
            "train/test_lerobot_export.py::test_a_task_that_smolvla_would_cut_is_refused",
        ),
        Removal(
            f"{TRAIN}lerobot_export/export.py",
            "atomic(root, replace_folder=False)",
            "atomic(root)",
            "train/test_lerobot_export.py::test_an_export_never_overwrites",
        ),
        Removal(
            f"{TRAIN}data/recordings.py",
            "if is_taken(stretch.driver, trial.outcome, outcomes)",
            "if True",
            "train/test_trials.py::test_successes_are_taken_under_their_own_tasks_and_the_rest_is_named",
        ),
        Removal(
            f"{TRAIN}data/skips.py",
            "if pattern not in self._used",
            "if False",
            "train/test_lost_work.py::test_a_skip_that_matches_nothing_is_refused",
        ),
        Removal(
            f"{TRAIN}run_folder.py",
            "            self._claim()\n",
            "",
            "train/test_lost_work.py::test_a_second_training_cannot_get_in_while_the_first_reads_its_data",
        ),
        Removal(
            f"{TRAIN}data/lerobot.py",
            "                plausibility.check_gripper(traces, stored, settings.starts_closed)\n",
            "",
            "train/test_published.py::test_a_contradiction_is_refused_with_its_cause_and_no_advice_to_skip",
        ),
        Removal(
            f"{TRAIN}data/lerobot.py",
            "if part in widths",
            "if False",
            "train/test_published.py::test_a_gripper_action_that_is_a_width_gives_grasps",
        ),
    ],
    "the Agent repeats a failed stage for ever": [
        Removal(
            f"{AGENT}round.py",
            "ledger.failures >= self._options.retries",
            "False",
            "agent/test_any_task.py::test_retries_are_bounded_and_the_operator_grants_more",
        ),
        Removal(
            f"{AGENT}round.py",
            "ledger.attempt.ticks >= (ledger.stage.patience_ticks or patience)",
            "False",
            "agent/test_any_task.py::test_presses_too_brief_to_see_end_in_a_question",
        ),
    ],
    "simulator truth reaches an Agent that is scored without it": [
        Removal(
            f"{RUNTIME}run/runner.py",
            'self._agent == "scripted" and isinstance',
            "isinstance",
            "agent/test_local.py::test_a_run_tells_only_the_scripted_agent_where_the_truth_is",
        ),
    ],
    "an input device moves the arm when nobody means it to": [
        Removal(
            TELEOP,
            "held = [jog for jog in fresh if jog.enabled]",
            "held = [jog for jog in fresh if jog.enabled or any(jog.twist)]",
            "control/test_teleop.py::test_nothing_moves_without_the_dead_mans_control",
        ),
        Removal(
            TELEOP,
            "jog.device != self.device and jog.device not in self.rested",
            "False",
            "control/test_teleop.py::test_a_device_that_was_never_seen_at_rest_moves_nothing",
        ),
        Removal(
            TELEOP,
            "if not may_move:",
            "if False:",
            "control/test_teleop.py::test_resuming_does_not_move_an_arm_whose_device_is_still_pushed",
        ),
        Removal(
            TELEOP,
            "if jog.age_s <= rules.teaching.input_age_s + rules.period_s",
            "",
            "control/test_teleop.py::test_a_lost_or_silent_device_holds_the_arm_and_the_policy_does_not_get_it_back",
        ),
        Removal(
            TELEOP,
            "now_s - self.changed_s > rules.teaching.stuck_s",
            "False",
            "control/test_teleop.py::test_a_stuck_key_stops_moving_the_arm_and_a_living_hand_goes_on",
        ),
        Removal(
            TELEOP,
            "if len(held) > 1:",
            "if False:",
            "control/test_teleop.py::test_two_inputs_at_once_stop_the_arm_and_neither_carries_on",
        ),
        Removal(
            TELEOP,
            "outward <= 0 or",
            "True or",
            "control/test_teleop.py::test_pushing_against_an_obstacle_is_no_fault_and_the_way_back_is_free",
        ),
        Removal(
            f"{RUNTIME}operator/console_link.py",
            "jog.age_s + time.monotonic() - self._jogs_s",
            "jog.age_s",
            "operator/test_console_link.py::test_a_console_that_hangs_does_not_keep_its_last_reading_alive",
        ),
        Removal(
            f"{RUNTIME}operator/console/relay.py",
            "replace(jog, age_s=now - at)",
            "jog",
            "operator/test_console.py::test_a_reading_has_its_true_age_and_a_late_mark_is_kept_where_a_late_opening_is_not",
        ),
    ],
    "a take-over drops what the hand holds, or the policy returns unasked": [
        Removal(
            STEP,
            "teleop.wanted(state.motion.target, ",
            "teleop.wanted(rules.body.measured(self.inputs.state), ",
            "control/test_teleop.py::test_taking_over_keeps_the_grip_and_only_handing_back_returns_the_arm",
        ),
        Removal(
            TELEOP,
            "        if not held:\n            return idle",
            "        if not held:\n            return replace(idle, taken_over=False)",
            "control/test_teleop.py::test_taking_over_keeps_the_grip_and_only_handing_back_returns_the_arm",
        ),
        Removal(
            f"{RUNTIME}run/loop.py",
            " or self.rules.guided):",
            "):",
            "control/test_teleop.py::test_a_guided_arm_is_sent_nothing_but_its_grip_and_may_be_anywhere",
        ),
    ],
    "a trial is lost or misfiled": [
        Removal(
            f"{RUNTIME}operator/scoreboard.py",
            "elif recorder is None or recorder.stopped is not None:",
            "elif True:",
            "operator/test_scoreboard.py::test_a_mark_is_confirmed_only_once_flushed_and_is_not_dropped_for_a_slow_disk",
        ),
        Removal(
            f"{RUNTIME}recording/recorder.py",
            " and not tick.record.outputs.marked",
            "",
            "operator/test_scoreboard.py::test_a_mark_is_confirmed_only_once_flushed_and_is_not_dropped_for_a_slow_disk",
        ),
        Removal(
            f"{RUNTIME}control/trials.py",
            "mark.number not in (None, last.number)",
            "False",
            "control/test_trials.py::test_a_late_mark_is_not_filed_under_the_next_trial",
        ),
        Removal(
            f"{RUNTIME}recording/scores.py",
            'text if is_plain else f"\'{text}"',
            "text",
            "recording/test_scores.py::test_the_table_has_every_trial_of_a_folder_once_and_no_cell_becomes_a_formula_or_a_date",
        ),
    ],
    "a crash corrupts the recording": [
        Removal(
            f"{RUNTIME}recording/recorder.py",
            "        self._sink.flush()\n",
            "",
            "recording/test_recorder.py::test_a_killed_run_opens_and_has_lost_only_its_last_moments",
        ),
        Removal(
            f"{RUNTIME}recording/writer.py",
            "< self._min_free_bytes",
            "< 0",
            "recording/test_recorder.py::test_recording_stops_with_a_message_before_the_disk_fills",
        ),
    ],
}
