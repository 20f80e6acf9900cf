"""The tests of scikit-learn that fastla is expected to fail, by reason. docs/differences.md explains the behaviour.

An entry is a test's name without "test_", and optionally a pattern in brackets that the test's id must contain.
"""

EXPECTED = {
    "reads or sets a private attribute": """
        nmf_n_components_auto pca_svd_solver_auto logreg_predict_proba_multinomial auto_algorithm gradient
        learning_rate_warmstart adaptive_learning_rate n_iter_no_change n_iter_no_change_inf tweak_params gamma_scale
        svc_raises_error_internal_representation lassoCV_does_not_set_precompute
    """,
    "expects an error or a warning about a limit of scikit-learn's solvers, which fastla's do not have": """
        parameter_checking nmf_custom_init_dtype_error sparse_pca_solver_error pca_validation[arpack|randomized]
        n_components_none[arpack] n_components_mle_error too_many_components[arpack-55] lasso_alpha_warning
        raises_value_error_if_positive_and_sparse check_input_false overridden_gram_matrix check_solver_option
        enet_coordinate_descent_raises_convergence large_sparse_matrix[liblinear|sag] liblinear_with_large_values
        ridge_fit_intercept_sparse_error ridge_fit_intercept_sparse_sag ridge_positive_error_test lbfgs_solver_error
        radius_neighbors_sort_results[tree|euclidean] bad_input[test_svm] lda_predict lda_transform
        neighbors_metrics[braycurtis|canberra|haversine|mahalanobis|minkowski|seuclidean]
    """,
    "expects a warning about a deprecated or redundant parameter": """
        path_function_deprecated_n_alphas penalty_none penalty_deprecated l1_ratio_None_deprecated
        logisticregression_warns_with_n_jobs lr_penalty_l1ratio_incompatible[l1-] probability_raises_futurewarning
        svc_nusvc_probA_probB_deprecated regularization_limits_ridge_gcv[csr.*svd]
    """,
    "expects the name, the iterates or the step count of one of scikit-learn's solvers": """
        ridge_regression[lsqr|sag|sparse_cg|svd] n_iter[test_ridge] warm_start[test_coordinate] warm_start_convergence
        liblinear_dual_random_state zero_max_iter[newton|sag] newton_cholesky_fallback_to_lbfgs verbose_sgd
        non_negative_factorization_consistency nmf_minibatchnmf_equivalence k_and_radius_neighbors_duplicates
    """,
    "wants two fits to agree more closely than their tol, or a value to the last bit": """
        nmf_true_reconstruction nmf_float32_float64_consistency lasso_dual_gap path_parameters[test_sparse]
        1d_multioutput_enet_and_multitask_enet_cv 1d_multioutput_lasso_and_multitask_lasso_cv logistic_cv
        logistic_cv_multinomial_score[neg_log_loss] sparse_dense_equality[6-24] same_multiple_output_sparse_dense
        svc[X_train[23]] sparse_oneclasssvm[X_train[23]] unsorted_indices svc_iris precomputed[test_svm]
        svc_clone_with_callable_kernel svc_ovr_tie_breaking custom_kernel_not_array_input[SVR]
        elasticnet_precompute_gram_weighted_samples
    """,
    "expects X to be overwritten": "inplace_data_preprocessing[None] enet_copy_X_False_check_input_False",
    "expects another type of error": """
        lassocv_alphas_validation[TypeError] ridgecv_alphas_validation[TypeError] path_unknown_parameter
        pairwise_kernels_filter_param svr_errors
    """,
    "expects another dtype": "dtype_match[test_logistic.*liblinear] lda_dtype_match[float32]",
    "gives input that fastla refuses: one class, negative weights, R squared of one row, a diverging network": """
        preserve_feature_names[Classifier] negative_weights_svc_leave_two_labels[label-1] mlp_diverging_loss
        negative_weight_equal_coeffs[label-1] ridgecv_alphas_zero[-3] ridgecv_sample_weight
    """,
    "a given Gram matrix is checked against X": "enet_float_precision",
    "an indefinite kernel gives its positive eigenpairs": "precomputed_kernel_not_psd",
    "whitening does not change the likelihood": "pca_score",
    "distances do not use the norms that they are given": "euclidean_distances_with_norms",
    "log-probabilities keep their order where probabilities round to 1": "predict_proba_multilabel",
    "directions beyond the rank of the class means are columns of zeros": "lda_orthogonality",
    "uses what fastla does not provide": """
        pairwise_kernels[chi2] unsupervised_inputs unsupervised_kneighbors[DM_]
        neighbors_metrics[DM_] valid_brute_metric_for_auto_algorithm[DM_] logistic_regression_callback_support
        logistic_regression_callback_fitted_estimator logistic_regression_callback_support_warning
    """,
}
