# What the plugin has decided on, of vLLM's server. Before you add a name, make sure that it is
# served or refused, and that it cannot get round the limits on a body, the API key or the guard on
# fetching media. The engine's flags are in vllm_spyre/config/flags/engine_flags.py. A new route
# is the operator's until vllm_spyre/frontend/permissions.py lists it.
server_flags: [allow_credentials, allowed_headers, allowed_methods, allowed_origins,
  anthropic_disabled_thinking_effort, api_key, api_server_count, chat_template,
  chat_template_content_format, cohere_format, cohere_is_reasoning_model, config,
  data_parallel_supervisor_port, default_chat_template_kwargs, device, disable_access_log_for_endpoints,
  disable_fastapi_docs, disable_uvicorn_access_log, dp_supervisor_probe_failure_threshold,
  dp_supervisor_probe_interval_s, dp_supervisor_probe_timeout_s, enable_auto_tool_choice,
  enable_flash_late_interaction, enable_force_include_usage, enable_log_deltas,
  enable_log_outputs, enable_offline_docs, enable_per_request_metrics, enable_prompt_token_ids,
  enable_prompt_tokens_details, enable_request_id_headers, enable_scale_out, enable_server_load_tracking,
  enable_ssl_refresh, enable_tokenizer_info_endpoint, endpoint_plugin_stop_timeout,
  exclude_tools_when_tool_choice_none, fingerprint_mode, fingerprint_value, grpc,
  grpc_port, h11_max_header_count, h11_max_incomplete_event_size, headless, headless_client_handshake_address,
  help, host, log_error_stack, lora_modules, max_log_len, max_tokenize_tokens,
  middleware, mm_tensor_refs_config, model_tag, port, reasoning_effort_map, response_role,
  return_tokens_as_token_ids, root_path, sse_keep_alive_interval, ssl_ca_certs,
  ssl_cert_reqs, ssl_certfile, ssl_ciphers, ssl_keyfile, tool_call_parser, tool_parser_plugin,
  tool_server, tool_strict_level, trust_request_chat_template, trust_request_mm_kwargs,
  uds, uvicorn_log_level]
routes:
  GET: [/docs, /docs/oauth2-redirect, /get_world_size, /health, /health_generate,
    /inference/v1/render_fingerprint, /is_paused, /is_sleeping, /kv_event_sources,
    /load, /metrics, /openapi.json, /ping, /redoc, /server_info, /tokenizer_info,
    /v1/models, '/v1/responses/{response_id}', /version, /weight_info]
  HEAD: [/docs, /docs/oauth2-redirect, /openapi.json, /redoc]
  POST: [/abort_requests, /classify, /cohere/v2/chat, /cohere/v2/chat/render,
    /collective_rpc, /detokenize, /finish_weight_update, /generative_scoring,
    /inference/v1/abort_requests, /inference/v1/generate, /init_weight_transfer_engine,
    /invocations, /is_scaling_elastic_ep, /pause, /ping, /pooling, /release_kv_cache_memory,
    /rerank, /reset_encoder_cache, /reset_mm_cache, /reset_prefix_cache, /resume,
    /scale_elastic_ep, /score, /shutdown_weight_transfer_engine, /sleep, /start_draft_weight_update,
    /start_profile, /start_weight_update, /stop_profile, /tokenize, /update_weight_version,
    /update_weights, /v1/chat/completions, /v1/chat/completions/batch, /v1/chat/completions/derender,
    /v1/chat/completions/render, /v1/completions, /v1/completions/derender, /v1/completions/render,
    /v1/decisions, /v1/embeddings, /v1/load_lora_adapter, /v1/messages, /v1/messages/count_tokens,
    /v1/messages/render, /v1/rerank, /v1/responses, /v1/responses/render, '/v1/responses/{response_id}/cancel',
    /v1/score, /v1/systemone, /v1/unload_lora_adapter, /v2/embed, /v2/rerank,
    /wake_up, /weight_checker]
  ANY: [/metrics]
request_fields:
  AnthropicContentBlock: [content, data, id, input, is_error, name, signature,
    source, text, thinking, tool, tool_name, tool_use_id, type]
  AnthropicCountTokensRequest: [chat_template_kwargs, messages, model, output_config,
    system, thinking, tool_choice, tools]
  AnthropicJsonOutputFormat: [json_schema, type]
  AnthropicMessage: [content, role]
  AnthropicMessagesRequest: [cache_salt, chat_template_kwargs, ec_transfer_params,
    kv_transfer_params, max_tokens, messages, metadata, min_tokens, mm_payload,
    model, output_config, return_mm_kwargs, stop_sequences, stream, system, temperature,
    thinking, tool_choice, tools, top_k, top_p, vllm_xargs, watermarking]
  AnthropicOutputConfig: [effort, format]
  AnthropicThinkingConfigAdaptive: [display, type]
  AnthropicThinkingConfigBetweenTools: [type]
  AnthropicThinkingConfigDisabled: [type]
  AnthropicThinkingConfigEnabled: [budget_tokens, display, type]
  AnthropicTool: [defer_loading, description, input_schema, name, strict, type]
  AnthropicToolChoice: [disable_parallel_tool_use, name, type]
  AudioURL: [url]
  BatchChatCompletionRequest: [add_generation_prompt, best_of, cache_salt, chat_template,
    chat_template_kwargs, continue_final_message, early_stopping, echo, frequency_penalty,
    guided_decoding_backend, include_reasoning, include_stop_str_in_output, length_penalty,
    logit_bias, logprob_token_ids, logprobs, max_completion_tokens, max_tokens,
    media_io_kwargs, messages, min_p, mm_processor_kwargs, model, n, presence_penalty,
    priority, repetition_penalty, request_id, response_format, return_token_ids,
    return_tokens_as_token_ids, seed, stop, structured_outputs, temperature, tool_choice,
    top_k, top_logprobs, top_p, use_beam_search, user, watermarking]
  ChatCompletionContentPartAudioEmbedsParam: [audio_embeds, type, uuid]
  ChatCompletionContentPartAudioParam: [audio_url, type]
  ChatCompletionContentPartImageEmbedsParam: [image_embeds, type, uuid]
  ChatCompletionContentPartPromptEmbedsParam: [data, type]
  ChatCompletionContentPartVideoEmbedsParam: [audio_embeds, type, uuid, video_embeds]
  ChatCompletionContentPartVideoParam: [type, video_url]
  ChatCompletionNamedFunction: [name]
  ChatCompletionNamedToolChoiceParam: [function, type]
  ChatCompletionRequest: [add_generation_prompt, add_special_tokens, allowed_token_ids,
    bad_words, cache_salt, chat_template, chat_template_kwargs, continue_final_message,
    documents, ec_transfer_params, echo, frequency_penalty, ignore_eos, include_reasoning,
    include_stop_str_in_output, kv_transfer_params, length_penalty, logit_bias,
    logprob_token_ids, logprobs, max_completion_tokens, max_tokens, media_io_kwargs,
    messages, min_p, min_tokens, mm_payload, mm_processor_kwargs, model, n, parallel_tool_calls,
    presence_penalty, priority, prompt_logprobs, reasoning_effort, repetition_detection,
    repetition_penalty, request_id, response_format, return_mm_kwargs, return_prompt_text,
    return_token_ids, return_token_offsets, return_tokens_as_token_ids, return_weight_versions,
    routed_experts_prompt_start, seed, session_id, skip_special_tokens, spaces_between_special_tokens,
    stop, stop_token_ids, stream, stream_interval, stream_options, structured_outputs,
    temperature, thinking_token_budget, tool_choice, tools, top_k, top_logprobs,
    top_p, truncate_prompt_tokens, truncation_side, use_beam_search, user, vllm_xargs,
    watermarking]
  ChatCompletionToolsParam: [defer_loading, function, type]
  ChoiceOption: [description, value]
  ChoiceQuestion: [choices, instructions, name, type]
  ClassificationChatRequest: [add_generation_prompt, add_special_tokens, cache_salt,
    chat_template, chat_template_kwargs, continue_final_message, media_io_kwargs,
    messages, mm_processor_kwargs, model, padding, priority, request_id, truncate_prompt_tokens,
    truncation_side, use_activation, user]
  ClassificationCompletionRequest: [add_special_tokens, cache_salt, input, media_io_kwargs,
    mm_processor_kwargs, model, padding, priority, request_id, truncate_prompt_tokens,
    truncation_side, use_activation, user]
  CohereChatV2Request: [chat_template_kwargs, citation_options, documents, frequency_penalty,
    k, kv_transfer_params, logprobs, max_tokens, messages, model, p, presence_penalty,
    priority, response_format, safety_mode, seed, stop_sequences, stream, strict_tools,
    temperature, thinking, tool_choice, tools, watermarking]
  CohereEmbedContent: [image_url, text, type]
  CohereEmbedInput: [content]
  CohereEmbedRequest: [cache_salt, embedding_types, images, input_type, inputs,
    max_tokens, media_io_kwargs, mm_processor_kwargs, model, output_dimension,
    priority, request_id, texts, truncate, user]
  CompletionRequest: [add_special_tokens, allowed_token_ids, bad_words, cache_salt,
    ec_transfer_params, echo, frequency_penalty, ignore_eos, include_stop_str_in_output,
    kv_transfer_params, length_penalty, logit_bias, logprob_token_ids, logprobs,
    max_tokens, min_p, min_tokens, mm_payload, model, n, presence_penalty, priority,
    prompt, prompt_embeds, prompt_logprobs, repetition_detection, repetition_penalty,
    request_id, response_format, return_mm_kwargs, return_token_ids, return_token_offsets,
    return_tokens_as_token_ids, return_weight_versions, routed_experts_prompt_start,
    seed, session_id, skip_special_tokens, spaces_between_special_tokens, stop,
    stop_token_ids, stream, stream_interval, stream_options, structured_outputs,
    suffix, temperature, thinking_token_budget, top_k, top_p, truncate_prompt_tokens,
    truncation_side, use_beam_search, user, vllm_xargs, watermarking]
  CompletionTokenUsageInfo: [reasoning_tokens]
  CustomChatCompletionContentPILImageParam: [image_pil, uuid]
  CustomChatCompletionContentSimpleAudioParam: [audio_url]
  CustomChatCompletionContentSimpleImageParam: [image_url, uuid]
  CustomChatCompletionContentSimpleVideoParam: [uuid, video_url]
  CustomChatCompletionContentToolReferenceParam: [name, type]
  CustomChatCompletionMessageParam: [content, name, reasoning, role, task, tool_call_id,
    tool_calls, tools]
  CustomThinkCompletionContentParam: [closed, thinking, type]
  DecisionInputMessage: [content, role, type]
  DecisionInputText: [text, type]
  DecisionRequest: [cache_salt, input, joint, model, questions, read_kwargs, safety_identifier]
  DerenderChatRequest: [chat_request, generate_response, model, prompt_token_ids,
    prompt_tokens, stream]
  DerenderChatStreamRequest: [chat_request, generate_chunk, model, prompt_token_ids,
    prompt_tokens, stream, stream_state]
  DerenderCompletionRequest: [completion_request, generate_responses, model, prompt_token_ids,
    prompt_tokens, stream]
  DerenderCompletionStreamRequest: [completion_request, generate_chunk, model,
    prompt_token_ids, prompt_tokens, stream, stream_state]
  DerenderStreamState: [last_tool_call_ids, logprob_context_token_ids, logprob_text_offset,
    output_chunk_lens, output_token_ids, prefix_offset, prev_token_ids, read_offset,
    role_sent, tools_streamed]
  DetokenizeRequest: [model, tokens]
  EmbeddingBatchChatInputRequest: [add_generation_prompt, add_special_tokens,
    cache_salt, chat_template, chat_template_kwargs, continue_final_message, dimensions,
    embed_dtype, encoding_format, endianness, input, media_io_kwargs, messages,
    mm_processor_kwargs, model, padding, priority, request_id, truncate_prompt_tokens,
    truncation_side, use_activation, user]
  EmbeddingBatchChatRequest: [add_generation_prompt, add_special_tokens, cache_salt,
    chat_template, chat_template_kwargs, continue_final_message, dimensions, embed_dtype,
    encoding_format, endianness, media_io_kwargs, messages, mm_processor_kwargs,
    model, padding, priority, request_id, truncate_prompt_tokens, truncation_side,
    use_activation, user]
  EmbeddingChatInputRequest: [add_generation_prompt, add_special_tokens, cache_salt,
    chat_template, chat_template_kwargs, continue_final_message, dimensions, embed_dtype,
    encoding_format, endianness, input, media_io_kwargs, messages, mm_processor_kwargs,
    model, padding, priority, request_id, truncate_prompt_tokens, truncation_side,
    use_activation, user]
  EmbeddingChatRequest: [add_generation_prompt, add_special_tokens, cache_salt,
    chat_template, chat_template_kwargs, continue_final_message, dimensions, embed_dtype,
    encoding_format, endianness, media_io_kwargs, messages, mm_processor_kwargs,
    model, padding, priority, request_id, truncate_prompt_tokens, truncation_side,
    use_activation, user]
  EmbeddingCompletionRequest: [add_special_tokens, cache_salt, dimensions, embed_dtype,
    encoding_format, endianness, input, media_io_kwargs, mm_processor_kwargs,
    model, padding, priority, request_id, truncate_prompt_tokens, truncation_side,
    use_activation, user]
  FunctionDefinition: [defer_loading, description, name, parameters, strict]
  GenerateLogProb: [logprob, rank, token_id]
  GenerateLogProbs: [content]
  GenerateLogProbsContent: [logprob, rank, token_id, top_logprobs]
  GenerateRequest: [cache_salt, content_parts, ec_transfer_params, encode_media_fragment,
    features, kv_transfer_params, media_io_kwargs, mm_processor_kwargs, model,
    output_mode, parse_context, priority, reasoning_ended, reasoning_parser_kwargs,
    request_id, return_prompt_features, return_token_ids, sampling_params, stream,
    stream_options, token_ids, token_offsets]
  GenerateTokensChoice: [aux_objects, finish_reason, index, logprobs, routed_experts,
    sampling_mask, stop_reason, token_ids, weight_versions]
  GenerateTokensResponse: [choices, created, ec_transfer_params, features, kv_transfer_params,
    media_fragment, metrics, mm_hashes, mm_placeholders, model, output_mode, prompt_logprobs,
    prompt_token_id_logprobs, prompt_token_ids, request_id, usage]
  GenerateTokensStreamChoice: [aux_objects, finish_reason, index, logprobs, routed_experts,
    sampling_mask, stop_reason, token_ids, weight_versions]
  GenerateTokensStreamResponse: [choices, metrics, mm_hashes, mm_placeholders,
    output_mode, prompt_token_ids, request_id, usage]
  GenerativeScoringRequest: [add_special_tokens, apply_softmax, cache_salt, item_first,
    items, label_token_ids, model, priority, query, request_id]
  IOProcessorRequest: [cache_salt, data, embed_dtype, encoding_format, endianness,
    media_io_kwargs, mm_processor_kwargs, model, padding, priority, request_id,
    task, truncate_prompt_tokens, truncation_side, user]
  JsonSchemaResponseFormat: [description, json_schema, name, strict]
  LateChunkingConfig: [chunk_size]
  LateChunkingParams: [chunk_size]
  LateInteractionParams: [mode, query_key, query_uses]
  LegacyStructuralTag: [begin, end, structural_tag_schema]
  LegacyStructuralTagResponseFormat: [structures, triggers, type]
  LoadLoRAAdapterRequest: [is_3d_lora_weight, load_inplace, lora_name, lora_path]
  Logprob: [decoded_token, logprob, rank]
  MultiModalFeatures: [kwargs_data, kwargs_refs, mm_hashes, mm_metadata, mm_placeholders]
  ObjectStorageMMReference: [digest, format, nbytes, uri]
  PILImage: [image_pil]
  ParseContext: [chat_template_kwargs, history_tool_call_cnt, include_reasoning,
    parallel_tool_calls, return_tokens_as_token_ids, tool_choice, tools]
  PerRequestMetrics: [generation_time_ms, mean_itl_ms, queue_time_ms, speculative_decoding,
    time_to_first_content_token_ms, time_to_first_token_ms, tokens_per_second]
  PlaceholderRangeInfo: [is_embed, length, offset]
  PoolingChatRequest: [add_generation_prompt, add_special_tokens, cache_salt,
    chat_template, chat_template_kwargs, continue_final_message, dimensions, embed_dtype,
    encoding_format, endianness, media_io_kwargs, messages, mm_processor_kwargs,
    model, padding, priority, request_id, task, truncate_prompt_tokens, truncation_side,
    use_activation, user]
  PoolingCompletionRequest: [add_special_tokens, cache_salt, dimensions, embed_dtype,
    encoding_format, endianness, input, media_io_kwargs, mm_processor_kwargs,
    model, padding, priority, request_id, task, truncate_prompt_tokens, truncation_side,
    use_activation, user]
  PoolingParams: [dimensions, extra_kwargs, late_chunking_params, late_interaction_params,
    output_kind, requires_token_ids, returned_token_ids, skip_reading_prefix_cache,
    step_tag_id, task, use_activation]
  PredicateQuestion: [instructions, name, type]
  PromptCacheOptionsParam: [comparison_response_id, mode, prewarm, ttl]
  PromptTokenUsageInfo: [cached_tokens, created_cache_tokens, multimodal_tokens]
  QuestionSpec: [criteria, instructions, type]
  ReasoningParserKwargs: [chat_template_kwargs]
  RepetitionDetectionParams: [max_pattern_size, min_count, min_pattern_size]
  RerankRequest: [add_special_tokens, cache_salt, chat_template_kwargs, documents,
    instruction, max_tokens_per_doc, max_tokens_per_query, media_io_kwargs, mm_processor_kwargs,
    model, padding, priority, query, request_id, return_documents, top_n, truncate_prompt_tokens,
    truncation_side, use_activation, user]
  ResponseFormat: [json_schema, type]
  ResponsesRequest: [background, cache_salt, chat_template_kwargs, ec_transfer_params,
    enable_response_messages, frequency_penalty, ignore_eos, include, include_reasoning,
    include_stop_str_in_output, input, instructions, kv_transfer_params, logit_bias,
    max_output_tokens, max_tool_calls, media_io_kwargs, metadata, min_p, min_tokens,
    mm_payload, mm_processor_kwargs, model, parallel_tool_calls, presence_penalty,
    previous_input_messages, previous_response_id, priority, prompt, prompt_cache_key,
    prompt_cache_options, prompt_cache_retention, reasoning, repetition_penalty,
    request_id, return_mm_kwargs, safety_identifier, seed, service_tier, session_id,
    skip_special_tokens, spaces_between_special_tokens, stop, stop_token_ids,
    store, stream, structured_outputs, temperature, text, thinking_token_budget,
    tool_choice, tools, top_k, top_logprobs, top_p, truncation, user, vllm_xargs,
    watermarking]
  SamplingParams: [allowed_token_ids, bad_words, detokenize, extra_args, flat_logprobs,
    frequency_penalty, ignore_eos, include_stop_str_in_output, logit_bias, logprob_token_ids,
    logprobs, max_tokens, min_p, min_tokens, n, output_kind, output_text_buffer_length,
    presence_penalty, prompt_logprob_start, prompt_logprob_token_ids, prompt_logprobs,
    repetition_detection, repetition_penalty, routed_experts_prompt_start, seed,
    skip_clone, skip_reading_prefix_cache, skip_special_tokens, spaces_between_special_tokens,
    stop, stop_token_ids, stream_interval, structured_outputs, temperature, thinking_token_budget,
    top_k, top_p, trace_decode_token_ids, watermarking]
  ScoreDataRequest: [add_special_tokens, cache_salt, chat_template_kwargs, data_1,
    data_2, instruction, max_tokens_per_doc, max_tokens_per_query, media_io_kwargs,
    mm_processor_kwargs, model, padding, priority, request_id, truncate_prompt_tokens,
    truncation_side, use_activation, user]
  ScoreLevel: [description, label]
  ScoreMultiModalParam: [content]
  ScoreQueriesDocumentsRequest: [add_special_tokens, cache_salt, chat_template_kwargs,
    documents, instruction, max_tokens_per_doc, max_tokens_per_query, media_io_kwargs,
    mm_processor_kwargs, model, padding, priority, queries, request_id, truncate_prompt_tokens,
    truncation_side, use_activation, user]
  ScoreQueriesItemsRequest: [add_special_tokens, cache_salt, chat_template_kwargs,
    instruction, items, max_tokens_per_doc, max_tokens_per_query, media_io_kwargs,
    mm_processor_kwargs, model, padding, priority, queries, request_id, truncate_prompt_tokens,
    truncation_side, use_activation, user]
  ScoreQuestion: [instructions, levels, name, type]
  ScoreTextRequest: [add_special_tokens, cache_salt, chat_template_kwargs, instruction,
    max_tokens_per_doc, max_tokens_per_query, media_io_kwargs, mm_processor_kwargs,
    model, padding, priority, request_id, text_1, text_2, truncate_prompt_tokens,
    truncation_side, use_activation, user]
  SpeculativeDecodingMetrics: [acceptance_histogram, draft_acceptance_rate, mean_acceptance_length,
    num_accepted_draft_tokens, num_draft_tokens, num_spec_steps, num_spec_tokens,
    num_verified_draft_tokens, per_step_accepted, per_step_drafted, per_step_verified]
  StartProfileRequest: [delay_iterations, max_iterations, profile_prefix, profiler_kwargs]
  StreamOptions: [continuous_usage_stats, include_usage]
  StructuralTagResponseFormat: [format, type]
  StructuredDecisionRequest: [audio, cache_salt, chat_template_kwargs, images,
    instructions, joint, model, priority, questions, read_kwargs, request_id,
    state, videos]
  StructuredOutputsParams: [choice, disable_additional_properties, disable_any_whitespace,
    grammar, json, json_object, regex, structural_tag, whitespace_pattern]
  TokenEmbeddingRequest: [add_special_tokens, cache_salt, dimensions, embed_dtype,
    encoding_format, endianness, input, late_chunking_params, media_io_kwargs,
    mm_processor_kwargs, model, padding, priority, request_id, truncate_prompt_tokens,
    truncation_side, use_activation, user]
  TokenizeChatRequest: [add_generation_prompt, add_special_tokens, chat_template,
    chat_template_kwargs, continue_final_message, documents, media_io_kwargs,
    messages, mm_processor_kwargs, model, reasoning_effort, response_format, return_token_strs,
    tools]
  TokenizeCompletionRequest: [add_special_tokens, model, prompt, return_token_strs]
  UnloadLoRAAdapterRequest: [lora_int_id, lora_name]
  UsageInfo: [completion_tokens, completion_tokens_details, prompt_tokens, prompt_tokens_details,
    total_tokens]
  VideoURL: [url]
  WeightVersionSpan: [end, start, version]
