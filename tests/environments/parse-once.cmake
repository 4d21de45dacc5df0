# Most of Horovod's build goes into parsing the same headers for each of its files.
cmake_language(DEFER CALL set_target_properties mxnet PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
cmake_language(DEFER CALL target_precompile_headers gloo PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:<bits/stdc++.h$<ANGLE-R>>")
