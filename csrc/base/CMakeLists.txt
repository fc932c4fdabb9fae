pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET GLOBAL libcjson)
pkg_check_modules(ISAL REQUIRED IMPORTED_TARGET GLOBAL libisal)
weft_layer(base PkgConfig::CJSON PkgConfig::ISAL OpenMP::OpenMP_C Threads::Threads m ${CMAKE_DL_LIBS})
set_source_files_properties(dtype.c PROPERTIES COMPILE_OPTIONS -O3)
